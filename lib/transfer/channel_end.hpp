#pragma once

// A channel is a stream between its writer and each other reader. The writer sends an inline
// message for every value. A small value counts against the capacity until the reader's ack, and a
// large one until its write ends.

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include <convene/channel.hpp>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// The labels of a writer's inline messages.
enum channel_label : std::uint8_t {
  hello_label,  ///< A digest of the readers, and the capacity.
  small_label,  ///< A manifest and the elements.
  bare_label,   ///< Only the elements, of the same entries as the last value.
  large_label,  ///< Nothing: the value is offered on the next substream.
  error_label,  ///< An error, which ends the channel.
};

/// One rank's end. All that is not constant is guarded by the engine's lock.
struct channel_end : std::enable_shared_from_this<channel_end> {
  struct remote_end {
    std::size_t unread() const noexcept {
      return small - std::min(small, stream.acknowledged()) + large;
    }

    comm::stream stream;
    int rank;
    std::uint64_t small = 0;  ///< How many small values this rank has written.
    std::size_t large = 0;    ///< How many large values it is writing now.
  };

  /// `all_readers` are sorted.
  channel_end(std::uint64_t number, int writing_rank, std::vector<int> all_readers,
              const channel_options& chosen) noexcept
      : id(number), writer(writing_rank), readers(std::move(all_readers)), settings(chosen) {}

  bool is_reader(int rank) const noexcept { return std::ranges::binary_search(readers, rank); }
  std::uint64_t digest() const noexcept;

  void open(comm::engine& engine, const comm::comm_state& comm);
  void close(int rank);

  /// Closes this end if it has neither handles nor operations.
  void close_if_unused(comm::engine& engine, int rank);

  /// Fails the channel for the readers too, after the values that have been written.
  void fail(const error& cause);

  const std::uint64_t id;
  const int writer;
  const std::vector<int> readers;
  const channel_options settings;

  std::vector<remote_end> remote_ends;  ///< To the writer, or to the other readers.
  error failure;                        ///< Why nothing more can be written.
  bool unflushed = false;  ///< `try_write` has written a value, which has yet to leave.
  bool closed = false;     ///< By this rank.
  bool dropped = false;    ///< It has no handle left.

  std::size_t operations = 0;
  core::list<waiter, waiter> pending;  ///< The reads and writes that closing fails.
  core::list<waiter, waiter> writes;   ///< The writes that have yet to be given room, in order.
  core::list<waiter, waiter> reads;

  std::optional<manifest> shape;  ///< The writer's static one, or the last that a reader was sent.
  bool shape_is_known = false;    ///< All the readers have the static shape.
  std::optional<manifest> last_small;  ///< The writer's last value's, unless that was large.
  std::uint64_t ack_batch = 1;         ///< How many values a reader acknowledges at once.
  core::encoder message;               ///< Kept for its memory.

  struct shared_value {
    bundle value;
    readiness ready;
  };
  /// On the writer's rank, the unread values. Elsewhere, the next value until a read takes it.
  std::deque<shared_value> local_values;
};

/// A read or a write, for as long as its body runs. It begins at the end of a queue.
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
  waiter listed_;
  waiter queued_;
};

/// The error that tells a reader to skip a value whose write has failed. Real errors name a rank.
inline error cancelled_write() { return error(errc::cancelled); }
inline bool is_cancelled_write(const error& e) noexcept {
  return e == errc::cancelled && e.ranks().empty();
}

// The fast paths for a write and a read of a small value.
fast_result try_write(comm::engine& engine, int rank, channel_end& end, const bundle& value);
fast_result try_read(int rank, channel_end& end, const intake& terms, bundle& result);

task write_value(composed_op& op, std::shared_ptr<channel_end> end, const bundle& value,
                 readiness ready);
task read_value(composed_op& op, std::shared_ptr<channel_end> end, const intake& terms,
                readiness targets, bundle& result);

}  // namespace convene::transfer
