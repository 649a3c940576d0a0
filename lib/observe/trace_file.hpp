#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "core/descriptor.hpp"

namespace convene::observe {

/// A file with a JSON array, one element to a line, that any number of processes append to. It is
/// valid JSON between appends, and each append repairs the damage from a process that died in one.
///
/// Opening empties a file that an earlier run has left: one that no other `trace_file` has open,
/// and that has not been written since this process began.
class trace_file {
 public:
  /// With `continues`, the file is never emptied. If `path` cannot be opened as a regular file,
  /// throws `exception` (`invalid_argument`).
  trace_file(std::string path, bool continues);

  /// Each line is a comma, an element and a newline. Returns false, having written nothing, if
  /// another process keeps the file locked for `timeout`. Throws `exception` if writing fails.
  bool append(std::string_view lines, std::chrono::nanoseconds timeout);

  const std::string& path() const noexcept { return path_; }

  /// Without file locks, appends from several processes or worlds may overwrite each other.
  bool has_locks() const noexcept { return has_locks_; }

 private:
  off_t end_of_elements() const;
  void write_at(off_t offset, std::string_view bytes) const;

  std::string path_;
  core::descriptor file_;
  bool has_locks_ = false;
};

}  // namespace convene::observe
