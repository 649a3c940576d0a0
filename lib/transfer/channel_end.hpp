#pragma once

// A channel is a line between its writer and each other reader. The writer sends a note for every
// value. A small one has its place in the capacity until the reader's receipt, and a large one
// until its write ends.

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include <convene/channel.hpp>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// The labels of a writer's notes.
enum channel_note : std::uint8_t {
  hello_note,  ///< A digest of the readers, and the capacity.
  small_note,  ///< A manifest and the elements.
  bare_note,   ///< Only the elements, of the same entries as the last value.
  large_note,  ///< Nothing: the value is offered on the next branch.
  over_note,   ///< An error, which ends the channel.
};

/// One rank's end. All that is not constant is guarded by the engine's lock.
struct channel_end : std::enable_shared_from_this<channel_end> {
  struct link {
    std::size_t unread() const noexcept { return small - std::min(small, line->receipts) + large; }

    mesh::line* line;
    int rank;
    std::uint64_t small = 0;  ///< How many such values we have written,
    std::size_t large = 0;    ///< and how many of these we are writing.
  };

  /// `all_readers` are sorted.
  channel_end(std::uint64_t number, int writing_rank, std::vector<int> all_readers,
              const channel_options& chosen) noexcept
      : id(number), writer(writing_rank), readers(std::move(all_readers)), settings(chosen) {}

  bool is_reader(int rank) const noexcept { return std::ranges::binary_search(readers, rank); }
  std::uint64_t digest() const noexcept;

  void open(mesh::node& node, const comm::session& group);
  void close(mesh::node& node, int rank);

  /// Closes it if it has neither handles nor operations.
  void tidy(comm::engine& host, mesh::node& node, int rank);

  /// Ends it for the readers too, after the values that have been written.
  void give_up(mesh::node& node, const error& cause);

  const std::uint64_t id;
  const int writer;
  const std::vector<int> readers;
  const channel_options settings;

  std::vector<link> links;  ///< To the writer, or to the other readers.
  error over;               ///< Why nothing more can be written.
  bool unflushed = false;   ///< `try_write` has written a value, which has yet to leave.
  bool closed = false;      ///< By this rank.
  bool dropped = false;     ///< It has no handle left.

  std::size_t visits = 0;
  core::list<waiter, waiter> pending;  ///< The visits that closing ends.
  core::list<waiter, waiter> writes;   ///< Those that have yet to be given room, in order.
  core::list<waiter, waiter> reads;

  std::optional<manifest> shape;  ///< The writer's static one, or the last that a reader was sent.
  bool shape_is_known = false;    ///< To all the readers.
  std::optional<manifest> last_small;  ///< The writer's last value's, unless that was large.
  std::uint64_t receipt_batch = 1;     ///< A reader's.
  core::encoder note;                  ///< Kept for its memory.

  struct shared_value {
    bundle value;
    clearance ready;
  };
  /// For the reader on the writer's rank; or another's next value, until a read succeeds with it.
  std::deque<shared_value> at_hand;
};

/// A read or a write, for as long as its script lasts. It begins at the end of a queue.
class channel_visit {
 public:
  channel_visit(errand& e, channel_end& end, core::list<waiter, waiter>& queue);
  channel_visit(const channel_visit&) = delete;
  channel_visit& operator=(const channel_visit&) = delete;
  ~channel_visit();

  bool is_first() const noexcept { return &queue_.front() == &queued_; }

  /// For the first: has the lines wake it.
  void watch_lines() const noexcept;

  /// Leaves the queue to the next.
  void pass() noexcept;

 private:
  channel_end& end_;
  core::list<waiter, waiter>& queue_;
  waiter listed_;
  waiter queued_;
};

/// What a reader hears of a value that the writer has taken back. No real error is without a rank.
inline error withdrawal() { return error(errc::cancelled); }
inline bool is_withdrawal(const error& e) noexcept {
  return e == errc::cancelled && e.ranks().empty();
}

// The shortcuts for a write and a read of a small value.
attempt try_write(comm::engine& host, mesh::node& node, int rank, channel_end& end,
                  const bundle& value);
attempt try_read(mesh::node& node, int rank, channel_end& end, const intake& terms, bundle& result);

task write_value(errand& e, std::shared_ptr<channel_end> end, const bundle& value, clearance ready);
task read_value(errand& e, std::shared_ptr<channel_end> end, const intake& terms, clearance targets,
                bundle& result);

}  // namespace convene::transfer
