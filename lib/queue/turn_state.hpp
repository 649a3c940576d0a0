#pragma once

#include <optional>

#include "comm/compare_calls.hpp"
#include "queue/turn_calls.hpp"

namespace convene::detail {

/// One turn on one rank, from `take_turn` until its outcome is known.
///
/// The turn is a composed operation that no handler waits for. Its first step is an offloaded
/// barrier, whose "kernel" is whatever the holder launches, so it is agreed, ordered, timed,
/// aborted and confirmed like any operation on a GPU. The user's `take_turn` and `finish` only
/// watch it.
class turn_state : public std::enable_shared_from_this<turn_state>, public core::hook<queue_state> {
 public:
  turn_state(std::shared_ptr<queue_state> of, const turn_options& opts);

  /// These start the user's calls. Any thread may call them.
  void take(take_turn_call& call, const asio::cancellation_slot& slot);
  void finish(comm_call& call, const asio::cancellation_slot& slot);

  /// Called by the holder: as `finish`, with no call to complete.
  void drop() noexcept;

  // For the holder: as the functions of `turn`.
  recording begin_recording();
  void launch(cuda_graph_exec graph, const recording& calls_in_it);

  const std::shared_ptr<queue_state> queue;
  const std::shared_ptr<nccl::turn> launcher;
  queue::turn_calls calls;

 private:
  class watch_op;

  // The rest is used under the engine's lock.

  void begin();
  static comm::composed_op::task run(comm::composed_op& op, turn_state& self);
  void on_granted();
  void stop_asking() noexcept;
  void on_calls_ended() noexcept;
  void on_outcome(const error& failure);
  void wake_watchers() noexcept;

  const std::chrono::nanoseconds timeout_;
  const std::uint64_t key_;
  comm::comparison compared_;
  comm::composed_op* op_ = nullptr;  // Null once the turn has ended.
  comm::sub_op* barrier_ = nullptr;
  core::list<comm::comm_op, comm::in_comm> watchers_;
  bool is_granted_ = false;
  bool has_ended_calls_ = false;
  std::optional<error> outcome_;
};

}  // namespace convene::detail
