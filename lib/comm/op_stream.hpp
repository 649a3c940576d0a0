#pragma once

#include <optional>

#include "comm/stream.hpp"

namespace convene::comm {

/// Counts an operation among those that wait for a backlog on `comm`, for as long as it lives.
class backlog_place {
 public:
  explicit backlog_place(comm_state& comm) noexcept : waiters_(comm.backlog_waiters) { ++waiters_; }
  backlog_place(const backlog_place&) = delete;
  backlog_place& operator=(const backlog_place&) = delete;
  ~backlog_place() { --waiters_; }

 private:
  std::size_t& waiters_;
};

/// Holds a composed operation's stream, if it has one, or accepts one for it. A message, an ack or
/// the end of the stream makes the operation runnable.
class op_stream {
 public:
  op_stream(engine& owner, comm_state& comm, mesh::operation& user) noexcept
      : engine_(owner), comm_(comm) {
    acceptor_.user = &user;
  }

  explicit operator bool() const noexcept { return static_cast<bool>(stream_); }
  const stream* operator->() const noexcept { return &stream_; }

  /// Takes ownership of `s`, which is closed when the operation ends, with the operation's error if
  /// any. `release` gives the stream up without closing it.
  void adopt(stream s) noexcept;
  stream release() noexcept;

  /// Opens a stream, and adopts it.
  void open(int rank, const stream_topic& topic) {
    adopt(stream::open(engine_, comm_, rank, topic));
  }

  /// Starts to accept a stream from rank `from`, or else from any rank, and adopts it when it
  /// comes. Throws `exception` if none can come. With `outlasts_peers`, an accept from any rank
  /// does not fail when no other rank is left.
  void accept(std::optional<int> from, const stream_topic& topic, bool outlasts_peers = false);

  /// Makes the operation fail if its communicator breaks. Without a stream or a sub-operation, it
  /// would not notice.
  void watch_context();

  /// Whether so many control frames wait for `rank` that it is evidently not reading, or another
  /// operation has a `backlog_place`, which this one must not overtake.
  bool has_backlog(int rank) const noexcept;

  /// Has `watch` wake the operation when the control frames for `rank` have gone, even if they have
  /// already. Operations are woken in the order of these calls. Until `close`, the operation fails
  /// if that rank does. Requires that there is no stream.
  void watch_backlog(int rank, flush_watch& watch);

  /// Adopts a stream that has been accepted. Returns the acceptor's or the stream's error, if any.
  error update();

  /// Stops accepting, and closes the stream if there is one.
  void close(const error& cause);

  /// Returns the rank at the other end of the stream, which must exist.
  int peer() const noexcept { return comm_.ranks->rank_of(stream_.in_mesh()->peer); }

  /// Returns `peer` if there is a stream, or else the one rank that it waits to accept one from.
  std::optional<int> other_end() const noexcept;

  /// While it is set, the stream's error only wakes the operation, and does not fail it.
  bool tolerates_end = false;

 private:
  void adopt_accepted() noexcept;
  void cancel_accept() noexcept;

  engine& engine_;
  comm_state& comm_;
  stream stream_;
  mesh::stream_acceptor acceptor_;
};

}  // namespace convene::comm
