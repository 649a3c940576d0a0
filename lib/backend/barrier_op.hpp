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

  /// The byte offset of each rank's piece, and then the end. Empty if each rank gets all the data.
  std::vector<std::size_t> starts;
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
/// barriers, so that a cancellation can release the user's buffers at any moment.
class barrier_op : public std::enable_shared_from_this<barrier_op> {
 public:
  barrier_op(backend::operation op, group_barriers barriers, const asio::any_io_executor& executor);

  /// Runs the part on a strand, and calls `ended` when its coroutine has returned.
  void start(const fault& planned, std::function<void()> ended);

  /// Any thread may call this. When it returns, the part has finished and released the buffers.
  void cancel();

 private:
  // Not type-erased: `any_io_executor` would count references to it with a fence, which
  // ThreadSanitizer reports as a race in users' tests.
  using strand = asio::strand<asio::any_io_executor>;

  // A step returns its error. Throwing is so slow that cancelled parts could pile up at a barrier.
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

  std::mutex mutex_;  // Guards `finished_`, and is held for each use of the user's buffers.
  bool finished_ = false;
  const std::vector<std::size_t> starts_;
};

}  // namespace convene::backends
