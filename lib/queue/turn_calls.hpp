#pragma once

#include "comm/call_log.hpp"
#include "nccl/turn.hpp"
#include "queue/queue_state.hpp"

namespace convene::queue {

/// Checks, logs and launches the calls of one turn, on the thread of its holder. Each function
/// throws `exception` for a bad call, before it has logged or launched anything.
class turn_calls {
 public:
  /// Both arguments must outlive it.
  turn_calls(detail::queue_state& queue, nccl::turn& launcher);

  void call(const detail::op_args& args);
  void send_recv(const batch& transfers);

  /// Returns the recording's number.
  std::uint64_t begin_recording();
  void end_recording() noexcept;
  void launch(cuda_graph_exec graph, std::uint64_t recording);

  /// Refuses any further call. Returns false if that had been done already.
  bool close() noexcept { return !std::exchange(is_closed_, true); }

  /// The engine's thread may read it once `close` has been called.
  const comm::call_log& log() const noexcept { return log_; }

 private:
  void require_room(std::size_t calls) const;
  void require_peer(int peer) const;
  void require_own_pairs(const batch& transfers) const;

  detail::queue_state& queue_;
  nccl::turn& launcher_;
  const int rank_;
  const int size_;
  comm::call_log log_;
  std::uint64_t recording_ = 0;  // The number of the one in progress, or 0.
  bool is_closed_ = false;
};

}  // namespace convene::queue
