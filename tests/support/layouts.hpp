#pragma once

// Random views, with a serial reference for where their elements are.

#include <vector>

#include <convene/strided_view.hpp>

#include "support/oracle.hpp"

namespace convene::test {

/// A shape of one to four dimensions with `count` elements, which `seed` picks.
shape random_shape(std::size_t count, std::uint64_t seed);

/// A way to cut a view from a larger tensor, by slices, lists of blocks and transposes. No two of
/// its elements are the same.
class random_layout {
 public:
  /// With `keeps_rows`, the innermost dimension stays innermost and adjacent.
  random_layout(dtype type, const shape& extents, std::uint64_t seed, bool keeps_rows = false);

  const shape& storage_shape() const { return storage_; }
  strided_view cut_from(const tensor& storage) const;

  /// For each element of the view, in order, its index in the storage.
  std::vector<std::size_t> indices() const;

  /// The bytes of a storage whose view holds `elements`, or `gap` bytes if there are none.
  bytes image(const bytes& elements) const;

  /// Whether `storage` has only `gap` bytes outside the view.
  bool spares_gaps(bytes storage) const;

  static constexpr std::byte gap{0xA5};

 private:
  struct dimension {
    std::size_t in_storage = 0;
    std::vector<std::int64_t> picks;  // The indices that the view has in the storage's dimension.
    bool is_slice = true;
  };

  dtype type_;
  shape storage_;
  std::vector<dimension> dimensions_;
};

}  // namespace convene::test
