#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <asio/awaitable.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/strand.hpp>

#include <convene/keyed_barrier.hpp>
#include <convene/reduce_barrier.hpp>

#include "backend/faults.hpp"

namespace convene::backends {

/// A copy of one rank's input.
struct input_copy {
  tensor data;
  std::vector<std::size_t> starts;  ///< Each rank's offset, and the end. Empty if all get all.
};

/// The barriers that the ranks of one group share. The key of a round is its operation's id.
struct group_barriers {
  group_barriers(const asio::any_io_executor& executor, int size)
      : reducing(executor, size), everyone(executor, size), pair(executor, 2) {}

  reduce_barrier reducing;
  keyed_barrier<std::shared_ptr<const input_copy>> everyone;
  keyed_barrier<std::shared_ptr<const input_copy>> pair;  ///< The sender is party 0.
};

/// One rank's part in one operation of the barrier backend. Only copies of its input reach the
/// barriers, so that it can let go of its buffers at any moment.
class barrier_op : public std::enable_shared_from_this<barrier_op> {
 public:
  barrier_op(backend::operation op, group_barriers barriers, const asio::any_io_executor& executor);

  /// Calls `ended` once nothing is left to cancel.
  void start(const fault& planned, std::function<void()> ended);

  /// From any thread. The operation has finished when it returns.
  void cancel();

 private:
  // Not type-erased: `any_io_executor` would count references to it with a fence, which
  // ThreadSanitizer reports as a race in users' tests.
  using strand = asio::strand<asio::any_io_executor>;

  // Errors are returned. Throwing takes so long that cancelled parts could pile up at a barrier.
  using step = asio::awaitable<error, strand>;

  step run(fault planned);
  step pause(std::chrono::nanoseconds duration);
  step reduce(tensor input);
  step exchange(tensor input);
  step copy(void* to, const void* from, std::size_t size);
  std::vector<std::size_t> piece_starts() const;
  error cancellation();
  void finish(const error& outcome);

  const backend::operation op_;
  const group_barriers barriers_;
  const strand strand_;
  asio::cancellation_signal signal_;

  std::mutex mutex_;  // Held for each use of the operation's memory.
  bool finished_ = false;
  const std::vector<std::size_t> starts_;
};

}  // namespace convene::backends
