#pragma once

#include "comm/data_op.hpp"

namespace convene::comm {

/// A collective, a send or a receive whose data a backend moves. It ends only when the protocol has
/// finished it and the backend has released its buffers.
class backend_op final : public data_op {
 public:
  backend_op(op_start&& start, data_path&& path) noexcept
      : data_op(std::move(start), path), prepared_(std::move(path.prepared)) {}

  void start(const mesh::signature& signature);

  void advance() override;
  void fail(const error& cause, fail_mode mode) override;
  backends::buffer_use try_release_buffers() override;
  std::vector<int> waiting_for() override;
  std::string_view obstacle() const override;

 private:
  bool is_running() const noexcept override { return work_ != nullptr; }
  void hand_over();
  void end_once_released();

  std::shared_ptr<const backends::preparation> prepared_;  // Moved to `work_` by `hand_over`.
  std::unique_ptr<offloader::work> work_;                  // Null before `hand_over`.
};

}  // namespace convene::comm
