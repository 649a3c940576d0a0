#pragma once

// Choosing where each element that one rank wants comes from. It does no I/O, and never looks at
// rows: only at the corners of boxes.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "transfer/box.hpp"

namespace convene::transfer {

/// A box that a rank holds. `index` is its number among that rank's boxes.
struct held_box {
  box place;
  int rank = 0;
  std::uint32_t index = 0;
};

/// The boxes that all ranks hold of one tensor.
class holdings {
 public:
  /// Requires that the box is not empty.
  void add(const held_box& held) { boxes_.push_back(held); }
  std::size_t size() const noexcept { return boxes_.size(); }

  /// Call it after the last `add`.
  void sort();

  /// The boxes are in order of where they begin in this dimension.
  std::size_t dimension() const noexcept { return dimension_; }

  /// A range that includes every box that meets `wanted`. Equal boxes are adjacent in it.
  std::span<const held_box> near(const box& wanted) const noexcept;

 private:
  std::vector<held_box> boxes_;
  std::size_t dimension_ = 0;
  std::vector<std::size_t> reach_;  // For each box, the greatest end there of it and those before.
};

/// Plans the transfers to one rank.
class reshard_planner {
 public:
  reshard_planner(int rank, int size) : rank_(rank), load_(static_cast<std::size_t>(size)) {}

  /// Divides `wanted` among the holders, and appends each part, with the `rank` and `index` of its
  /// source, to `parts`. Returns a part that nobody holds, if there is one.
  std::optional<box> plan(const holdings& all, const box& wanted, std::size_t element_bytes,
                          std::vector<held_box>& parts);

 private:
  void sweep(std::span<const held_box> held, std::size_t dimension, std::size_t element_bytes,
             std::vector<held_box>& parts);
  void take(std::span<const held_box> replicas, std::size_t element_bytes,
            std::vector<held_box>& parts);
  void share_out(const box& part, std::span<const held_box> replicas, std::size_t element_bytes,
                 std::vector<held_box>& parts);

  int rank_;
  std::vector<std::size_t> load_;  // The bytes that each rank has been given to send so far.
  std::vector<box> missing_;       // What has no source yet, of the box that is being planned.
  std::vector<box> in_reach_;      // During a sweep, what the present held box may have of that.
};

}  // namespace convene::transfer
