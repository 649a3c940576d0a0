#pragma once

// Runs of many small operations on a GPU, such as a decoder's step. The ranks agree once, on a
// turn, and each call in it then goes straight to NCCL, on the caller's thread and stream.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <convene/batch.hpp>
#include <convene/detail/queue_calls.hpp>

namespace convene {

/// Stands for the calls that `turn::record` has seen captured into a CUDA graph.
class recording {
 public:
  /// An empty one, which cannot be launched.
  recording() noexcept = default;

 private:
  friend class detail::turn_state;

  std::uint64_t queue_ = 0;
  std::uint64_t number_ = 0;
};

/// This rank's GPU, from `device_queue::take_turn` until `finish`. Meanwhile convene launches
/// nothing else on it, so the holder may also call another user of NCCL, such as PyTorch. It can be
/// moved but not copied, and used by one thread at a time, which need not be the executor's.
///
/// Every call below but `finish` is a plain function. Unless it says otherwise:
///
/// - It is **on the turn's stream** when it returns, with no message, allocation or wait for a
///   peer. Like any launch it blocks if CUDA's queue is full, and before NCCL 2.28.7 not even the
///   turn's timeout frees it. Make this rank's GPU the thread's current device, as for a kernel.
/// - **Buffers** are device tensors, with the sizes and overlaps of the `communicator`'s operation
///   of that name. They are in use until the stream has passed the call, even if the turn fails.
///   The pointers are not checked.
/// - It **throws** `exception` only for what this rank alone can see, before it launches anything:
///   `invalid_argument` for bad arguments, a peer that the queue has not connected, or a turn that
///   is empty or finished; `unsupported` for a dtype that cannot be reduced; and `limit_exceeded`
///   past `queue_options::max_bytes` or `max_calls`.
/// - **Any other failure** is reported by `finish`. Calls after it do nothing, and the stream's
///   other work runs on bad data, so trust no result before `finish` has succeeded.
class [[nodiscard]] turn {
 public:
  /// Each entry of a batch counts as a call, and so does each call that is recorded.
  static constexpr std::size_t max_calls = 4096;

  /// An empty one, as after a move.
  turn() noexcept = default;
  turn(turn&&) noexcept = default;
  turn& operator=(turn&& other) noexcept {
    turn(std::move(other)).state_.swap(state_);
    return *this;
  }

  /// Ends the turn as `finish` does, but nobody hears the outcome. It does not wait. If the turn
  /// has no calls it leaves the stream alone, so `finish` one that only another library has used.
  ~turn();

  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// The stream of `turn_options`, or null for an empty turn.
  cuda_stream stream() const noexcept;

  void all_reduce(const_tensor_view in, tensor_view out, reduce_op op = reduce_op::sum);
  void reduce(const_tensor_view in, tensor_view out, int root, reduce_op op = reduce_op::sum);
  void reduce_scatter(const_tensor_view in, tensor_view out, reduce_op op = reduce_op::sum);
  void broadcast(tensor_view data, int root);
  void all_gather(const_tensor_view in, tensor_view out);

  /// Every rank must be one of the queue's peers.
  void all_to_all(const_tensor_view in, tensor_view out);

  /// A send holds up the stream until its receive runs, so ranks that send to each other, or to
  /// themselves, need `send_recv`. Both ends come between the same two collectives of one turn.
  void send(const_tensor_view data, int peer);
  void recv(tensor_view data, int peer);

  /// Launches the transfers as one NCCL group. Only the ranks that have a transfer need call it,
  /// and the other end of one may be a plain `send` or `recv`.
  void send_recv(const batch& transfers);

  /// Calls `make_calls()`, during which this turn's calls are captured and do not run. Begin
  /// capturing the stream before it, and end afterwards. Every rank records at the same point, and
  /// their calls are compared like the turn's others.
  ///
  /// It throws `invalid_argument` if the stream is not being captured, and `unsupported` in a
  /// `local_world` of several ranks, where NCCL's graphs can deadlock.
  template <std::invocable Function>
  [[nodiscard]] recording record(Function&& make_calls) {
    const recording made = begin_recording();
    try {
      std::forward<Function>(make_calls)();
    } catch (...) {
      end_recording();
      throw;
    }
    end_recording();
    return made;
  }

  /// Launches `graph`, which was captured with `calls`, on this queue. Every rank launches the same
  /// recording. The captured buffers must outlive the graph, and NCCL can free the queue's memory
  /// only once the graph has been destroyed.
  void launch(cuda_graph_exec graph, const recording& calls);

  /// Ends the turn, so that the GPU's other operations can follow it, and compares its calls with
  /// the other ranks' while they run. Initiating it records one event on the stream. It throws
  /// `exception` (`invalid_argument`) for an empty turn.
  ///
  /// - **Completion** is `void(error)`. Success means that every rank has made the same calls, that
  ///   each one's stream has reached this point unharmed, and the same of the queue's earlier
  ///   turns.
  /// - **Errors** break the queue on every rank: `mismatch`, which names the first call that
  ///   differs, `timed_out`, `peer_lost`, `aborted`, `backend_failure`, and `invalid_argument` if
  ///   the stream is still being captured. After one, the stream may still be using the buffers.
  /// - **Cancellation** ends only the wait. A second `finish` waits again.
  template <detail::completion_token Token = asio::deferred_t>
  auto finish(Token&& token = {}) {
    if (!state_) detail::throw_empty_turn("finish");
    return asio::async_initiate<Token, void(error)>(
        detail::initiation<detail::turn_state, detail::comm_call>(state_), token,
        detail::op_args(detail::op_kind::finish, {}, {}, 0, {}));
  }

 private:
  friend class detail::turn_state;

  recording begin_recording();
  void end_recording() noexcept;

  std::shared_ptr<detail::turn_state> state_;
};

/// The ranks of a group, with an NCCL communicator that is ready for direct calls. It comes from
/// `open_queue`, and like the result of a `split` it does not depend on that group. Copies refer to
/// the same queue, which closes once they and its turns have gone. Any thread may use it.
class device_queue {
 public:
  /// An empty handle. Starting an operation on it throws `exception` (`invalid_argument`).
  device_queue() noexcept = default;

  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// As in the group; -1 and 0 for an empty handle.
  int rank() const noexcept { return group().rank(); }
  int size() const noexcept { return group().size(); }

  /// A collective that takes the next place in the order of this rank's GPU. It may be started
  /// before the previous turn is finished, so that the agreement overlaps that step. A queue's
  /// turns are granted in the order of these calls.
  ///
  /// - **Completion** is `void(error, turn)`, once the GPU has run its earlier operations. Only a
  ///   finished turn on the same stream may still be running. So inside a turn, awaiting another
  ///   turn or any operation on device tensors waits until the timeout.
  /// - **Errors** are those of any collective, with `mismatch` for keys that differ, and
  ///   `invalid_argument` for `cudaStreamPerThread`.
  /// - **Cancellation**, or the timeout, leaves the queue usable if the ranks have yet to agree.
  ///   After that a cancellation is ignored, and the timeout breaks the queue.
  template <detail::completion_token<turn> Token = asio::deferred_t>
  auto take_turn(const turn_options& opts = {}, Token&& token = {}) const {
    if (!state_) detail::throw_empty_turn("take_turn");
    return asio::async_initiate<Token, void(error, turn)>(
        detail::initiation<detail::queue_state, detail::take_turn_call, turn>(state_), token, opts);
  }
  template <detail::completion_token<turn> Token>
  auto take_turn(Token&& token) const {
    return take_turn(turn_options(), std::forward<Token>(token));
  }

  /// Breaks the queue on every rank, and stops its kernels. It waits for nothing.
  void abort() const { group().abort(); }

  /// As `communicator::close`: waits for this rank's turns to end, and leaves the queue.
  template <detail::completion_token Token = asio::deferred_t>
  auto close(Token&& token = {}) const {
    return group().close(std::forward<Token>(token));
  }

 private:
  friend class detail::queue_state;

  const communicator& group() const noexcept;

  std::shared_ptr<detail::queue_state> state_;
};

/// A collective that makes a queue for the ranks of `group`, which all need a GPU. It initialises
/// NCCL and connects all that `opts` declares, which holds up the GPU's other operations.
///
/// - **Completion** is `void(error, device_queue)`.
/// - **Errors** are those of any collective, with `unsupported` if a rank has no GPU, and
///   `mismatch` if ranks differ in `max_bytes`. Neither they nor a **cancellation** break `group`.
template <detail::completion_token<device_queue> Token = asio::deferred_t>
auto open_queue(const communicator& group, const queue_options& opts = {}, Token&& token = {}) {
  if (!group) detail::throw_empty_handle(detail::op_kind::open_queue);
  using initiation = detail::initiation<detail::comm_handle, detail::open_queue_call, device_queue>;
  return asio::async_initiate<Token, void(error, device_queue)>(
      initiation(detail::handle_of(group)), token, detail::queue_args(opts));
}
template <detail::completion_token<device_queue> Token>
auto open_queue(const communicator& group, Token&& token) {
  return open_queue(group, queue_options(), std::forward<Token>(token));
}

}  // namespace convene
