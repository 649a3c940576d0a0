#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/descriptor.hpp"

namespace convene::link {

/// From `ulimit -f`, which also counts for files in memory. Passing it would raise SIGXFSZ.
std::uint64_t largest_file() noexcept;

/// Makes a nameless file in memory, whose size cannot change.
core::descriptor create_sealed(const char* label, std::size_t size);

/// The size of such a file. Throws for one that could shrink, which would raise SIGBUS.
std::size_t sealed_size(const core::descriptor& memory);

/// The memory that two ranks share: a ring in each direction. It has no name in any file system,
/// and goes away with the last process that maps it.
class segment {
 public:
  /// The bytes of data in each ring, in a group of `ranks`.
  static std::size_t capacity_for(int ranks) noexcept;

  /// Makes the memory, sealed at its size.
  static core::descriptor create(std::size_t capacity);

  segment() = default;

  /// Maps what `create` made. Throws if it is anything else.
  segment(const core::descriptor& memory, std::size_t capacity);

  std::size_t capacity() const noexcept { return capacity_; }

  /// The ring that the lower rank writes, or else the other.
  std::byte* ring_memory(bool from_lower) const noexcept;

 private:
  std::shared_ptr<void> mapping_;
  std::size_t capacity_ = 0;
};

}  // namespace convene::link
