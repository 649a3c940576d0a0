#pragma once

#include <cstdint>
#include <vector>

#include "comm/collective_op.hpp"

namespace convene::comm {

/// `communicator::split`: an all-gather of the ranks' colors and keys, and then a new group.
class split_op final : public collective_op {
 public:
  split_op(op_start&& start, const data_path& path);
  ~split_op() override { destroy_algorithm(); }

  void start(const mesh::signature& signature) override;

 private:
  struct row {
    std::int32_t color;
    std::int32_t key;
  };

  const detail::op_args& algorithm_args() const noexcept override { return gathering_; }
  void on_end() override;

  /// Returns the peers with this rank's color, by key and then rank; none if the color is negative.
  std::vector<int> members() const;

  row own_row_;
  std::vector<row> rows_;
  detail::op_args gathering_;
  mesh::context* formed_ = nullptr;
};

}  // namespace convene::comm
