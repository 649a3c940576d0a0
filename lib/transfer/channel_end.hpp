#pragma once

// A channel is a stream from its writer to each reader on another rank, which carries one inline
// message for every value. A *small* value is copied into that message, and counts against the
// capacity until the reader's ack. A *large* value is only announced there. It is then offered on a
// substream (see offer_protocol.hpp), and counts until that transfer ends.

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include <convene/channel.hpp>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// The labels of a writer's inline messages.
enum channel_label : std::uint8_t {
  hello_label,  ///< The first message: a digest of the list of readers, and the capacity.
  small_label,  ///< A small value: its manifest, and then its elements.
  bare_label,   ///< Only the elements of a small value that has the last value's entries.
  large_label,  ///< An empty message: a large value is offered on the next substream.
  error_label,  ///< An error, which ends the channel.
};

/// The state of one rank's end of a channel, shared by its handles and its reads and writes, which
/// are in channel_read.cpp and channel_write.cpp. The engine's lock guards all that is not `const`.
struct channel_end : std::enable_shared_from_this<channel_end> {
  /// The stream to one other rank. Only the writer uses the counts.
  struct remote_end {
    std::size_t unread() const noexcept {
      return small - std::min(small, stream.acknowledged()) + large;
    }

    comm::stream stream;
    int rank;
    std::uint64_t small = 0;  ///< How many small values this rank has written.
    std::size_t large = 0;    ///< How many large values are in flight to `rank`.
  };

  /// `all_readers` must be sorted.
  channel_end(std::uint64_t number, int writing_rank, std::vector<int> all_readers,
              const channel_options& chosen) noexcept
      : id(number), writer(writing_rank), readers(std::move(all_readers)), settings(chosen) {}

  bool is_reader(int rank) const noexcept { return std::ranges::binary_search(readers, rank); }

  /// A hash of `readers`, by which a reader checks that its list is the writer's.
  std::uint64_t digest() const noexcept;

  void open(comm::engine& engine, const comm::comm_state& comm);
  void close(int rank);

  /// Closes this end if it has neither handles nor operations.
  void close_if_unused(comm::engine& engine, int rank);

  /// Fails the channel, unless it has ended. The readers get `cause` after the values written.
  void fail(const error& cause);

  const std::uint64_t id;
  const int writer;
  const std::vector<int> readers;
  const channel_options settings;

  std::vector<remote_end> remote_ends;  ///< To the writer, or to each remote reader.
  error failure;                        ///< Why the channel has ended, if it has.

  /// `try_write` has queued a value that a link has not yet taken. The `write_value` of the same
  /// call clears this before the lock is released, so no other write ever sees it set.
  bool unflushed = false;
  bool closed = false;   ///< This rank has closed its end.
  bool dropped = false;  ///< The user's last handle has been dropped.

  std::size_t operations = 0;          ///< How many `channel_op`s exist.
  core::list<waiter, waiter> pending;  ///< The reads and writes that `close` must fail.
  core::list<waiter, waiter> writes;   ///< The writes that have not begun to send, in order.
  core::list<waiter, waiter> reads;    ///< The unfinished reads, in order.

  /// On the writer's rank, the static shape if there is one. Elsewhere, the last manifest received.
  std::optional<manifest> shape;
  bool shape_is_known = false;         ///< Every reader has received the static shape.
  std::optional<manifest> last_small;  ///< The entries of the last value written, if it was small.
  std::uint64_t ack_batch = 1;         ///< How many values a reader acknowledges at once.
  core::encoder message;               ///< A buffer that small writes reuse.

  /// On the writer's rank, the values that its own reads have yet to take. Elsewhere, at most one
  /// small value, which has been taken off the stream but not yet given to a read.
  std::deque<ready_bundle> local_values;
};

/// Registers a read or a write with its `channel_end`, as a local variable of the coroutine. It
/// joins the back of `queue`, which is `reads` or `writes`; only the first in a queue may proceed.
class channel_op {
 public:
  channel_op(composed_op& op, channel_end& end, core::list<waiter, waiter>& queue);
  channel_op(const channel_op&) = delete;
  channel_op& operator=(const channel_op&) = delete;
  ~channel_op();

  bool is_first() const noexcept { return &queue_.front() == &queued_; }

  /// Makes the channel's streams wake this operation, which must be the first.
  void watch_streams() const noexcept;

  /// Leaves the queue, and wakes the next operation if this was the first.
  void leave_queue() noexcept;

 private:
  channel_end& end_;
  core::list<waiter, waiter>& queue_;
  waiter listed_;  // In `end_.pending`.
  waiter queued_;  // In `queue_`.
};

/// Tells a reader to skip a large value whose write failed before any reader had accepted it. It
/// names no rank, which distinguishes it from a real cancellation.
inline error cancelled_write() { return error(errc::cancelled); }
inline bool is_cancelled_write(const error& e) noexcept {
  return e == errc::cancelled && e.ranks().empty();
}

// The fast paths, which write or read a small value under the lock, with no coroutine. They return
// `needs_frames` if only an ack or a value has yet to arrive, and may then be called again. They
// never report an error, and may return `needs_slow_path` with part of the work done:
// - `try_write` has queued the value on the streams if it sets `end.unflushed`.
// - `try_read` may have moved the value to `end.local_values`, or have set `end.failure`.
fast_result try_write(comm::engine& engine, int rank, channel_end& end, const bundle& value);
fast_result try_read(int rank, channel_end& end, const intake& terms, bundle& result);

// The slow paths: the bodies of the composed operations, which carry on from that state.
task write_value(composed_op& op, std::shared_ptr<channel_end> end, const bundle& value,
                 readiness ready);
task read_value(composed_op& op, std::shared_ptr<channel_end> end, const intake& terms,
                readiness targets, bundle& result);

}  // namespace convene::transfer
