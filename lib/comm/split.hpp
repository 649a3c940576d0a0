#pragma once

#include <cstdint>
#include <vector>

#include <convene/detail/op_args.hpp>

#include "mesh/group.hpp"

namespace convene::comm {

/// What the ranks of a split tell each other, and the group that follows from it.
class split_table {
 public:
  split_table(const mesh::group& parent, int color, int key);

  /// The all-gather that fills it in.
  const detail::op_args& gathering() const noexcept { return gathering_; }

  /// The peers with this rank's color, by key and then by rank; none if the color is negative.
  std::vector<int> members(const mesh::group& parent) const;

 private:
  struct row {
    std::int32_t color;
    std::int32_t key;
  };

  row own_;
  std::vector<row> rows_;
  detail::op_args gathering_;
};

}  // namespace convene::comm
