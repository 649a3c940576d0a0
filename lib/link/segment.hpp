#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/descriptor.hpp"

namespace convene::link {

/// The `ulimit -f` limit, which also applies to a memfd. Exceeding it would raise SIGXFSZ.
std::uint64_t largest_file() noexcept;

/// Creates a memfd, sealed so that its size cannot change.
core::descriptor create_sealed(const char* label, std::size_t size);

/// Returns a sealed memfd's size. Throws if it could shrink, since reads could then raise SIGBUS.
std::size_t sealed_size(const core::descriptor& memory);

/// A mapping of the memfd that two ranks share, which holds a ring in each direction. It has no
/// name in any file system, and is freed when the last process unmaps it.
class segment {
 public:
  /// The size of each ring's data area, in a world of `ranks`.
  static std::size_t capacity_for(int ranks) noexcept;

  /// Creates the sealed memfd, for both ranks to map.
  static core::descriptor create(std::size_t capacity);

  segment() = default;

  /// Maps the result of `create`. Throws if `memory` is not sealed at the size for `capacity`.
  segment(const core::descriptor& memory, std::size_t capacity);

  std::size_t capacity() const noexcept { return capacity_; }

  /// The ring that the lower rank writes if `from_lower`, and otherwise the higher rank's.
  std::byte* ring_memory(bool from_lower) const noexcept;

 private:
  std::shared_ptr<void> mapping_;
  std::size_t capacity_ = 0;
};

}  // namespace convene::link
