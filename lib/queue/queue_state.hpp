#pragma once

#include <memory>
#include <vector>

#include <convene/device_queue.hpp>

#include "comm/comm_handle.hpp"
#include "nccl/communicator.hpp"

namespace convene::detail {

/// One rank's end of a `device_queue`. The queue is a group of its own, which users cannot reach,
/// so it breaks, aborts and closes as any group does. That group's NCCL communicator is the
/// queue's.
class queue_state : public std::enable_shared_from_this<queue_state> {
 public:
  queue_state(communicator own, std::shared_ptr<nccl::communicator> warmed,
              nccl::warm_up_plan connected) noexcept
      : group(std::move(own)), nccl(std::move(warmed)), plan(std::move(connected)) {}

  device_queue make_handle() {
    device_queue handle;
    handle.state_ = shared_from_this();
    return handle;
  }

  comm::engine& engine() const noexcept { return *handle_of(group)->engine; }
  comm::comm_state& comm() const noexcept { return *handle_of(group)->state; }

  const communicator group;
  const std::shared_ptr<nccl::communicator> nccl;
  const nccl::warm_up_plan plan;

  /// How many recordings have been begun. Atomic, since a turn that has failed may still be held.
  std::atomic<std::uint64_t> recordings{0};

  // The rest is guarded by the engine's lock.
  core::list<turn_state, queue_state> asked;  ///< The turns that have yet to be granted.
  core::list<turn_state, queue_state> begun;  ///< The turns that have been granted and not ended.
  error failure;                              ///< Why the first of those that failed did.
};

}  // namespace convene::detail
