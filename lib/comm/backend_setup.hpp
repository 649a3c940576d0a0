#pragma once

#include <limits>
#include <list>

#include "comm/comm_op.hpp"

namespace convene::comm {

/// Runs a device backend's `setup_steps` for one group, under the engine's lock. The steps are
/// collectives that take the group's first sequence numbers, and each waits for the one before.
/// Users may start operations meanwhile; those that need the GPU wait for `data_op::is_set_up`.
class backend_setup {
 public:
  static constexpr int all_steps = std::numeric_limits<int>::max();

  backend_setup(engine& owner, comm_state& group) noexcept : engine_(owner), group_(group) {}
  void start(std::vector<backends::setup_step> steps);

  /// Returns true once the first `count` steps have succeeded, or all of them if there are fewer.
  bool has_done(int count) const noexcept { return done_ >= count || done_ == std::ssize(steps_); }
  const error& failure() const noexcept { return failure_; }

  /// Makes `op` runnable when the next step ends.
  void wake_after_step(comm_op& op) noexcept {
    if (!core::is_linked<in_comm>(op)) waiting_.push_back(op);
  }

 private:
  struct step final : internal_call {
    step(backend_setup& of, backends::setup_step what) noexcept;
    void on_end(const error& failure) override { whole.end_step(failure); }

    backend_setup& whole;
    const backends::setup_step given;
  };

  void end_step(const error& outcome);

  engine& engine_;
  comm_state& group_;
  std::list<step> steps_;
  int done_ = 0;
  error failure_;
  core::list<comm_op, in_comm> waiting_;
};

}  // namespace convene::comm
