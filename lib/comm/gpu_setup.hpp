#pragma once

#include <array>

#include "comm/comm_op.hpp"

namespace convene::comm {

/// The initialisation of a group's NCCL communicator: three collectives, which take the group's
/// first sequence numbers. They make NCCL's unique id, broadcast it, and initialise, each after the
/// one before. The group's first operations may be started meanwhile, and wait for it.
class gpu_setup {
 public:
  static constexpr int steps = 3;

  gpu_setup(engine& owner, comm_state& group) noexcept;
  void start();

  int steps_done() const noexcept { return steps_done_; }
  const error& failure() const noexcept { return failure_; }

  /// Makes `op` runnable when the next step ends.
  void wake_after_step(comm_op& op) noexcept {
    if (!core::is_linked<in_comm>(op)) waiting_.push_back(op);
  }

 private:
  using purpose = backends::preparation::purpose;

  class step final : public internal_call {
   public:
    step(gpu_setup& whole, purpose what) noexcept;
    void on_end(const error& failure) override { whole_.end_step(failure); }

    const purpose is_for;

   private:
    gpu_setup& whole_;
  };

  void end_step(const error& outcome);

  engine& engine_;
  comm_state& group_;
  std::array<std::byte, backends::preparation::group_key_bytes> key_{};
  std::array<step, steps> steps_;
  int steps_done_ = 0;
  error failure_;
  core::list<comm_op, in_comm> waiting_;
};

}  // namespace convene::comm
