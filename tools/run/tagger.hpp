#pragma once

#include <string>

#include "core/descriptor.hpp"

namespace convene::run {

/// Copies a rank's output to ours in whole lines, each with a tag before it.
class tagger {
 public:
  tagger(core::descriptor source, int destination, std::string tag);

  /// The descriptor to poll, or -1 once the source has ended.
  int source() const noexcept { return source_.get(); }

  /// Reads once without waiting, and copies the complete lines. Returns whether it read anything.
  bool pump();

  /// Copies all the remaining output, and ends an unfinished line.
  void finish();

 private:
  void emit(bool everything);

  core::descriptor source_;
  int destination_;
  std::string tag_;
  std::string unfinished_;
};

}  // namespace convene::run
