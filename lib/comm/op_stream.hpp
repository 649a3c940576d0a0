#pragma once

#include <optional>

#include "comm/stream.hpp"

namespace convene::comm {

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

  /// Whether so many control frames wait for `rank` that it is evidently not reading. If so, this
  /// has `watch` wake the operation when they have gone, and makes the operation fail if that rank
  /// does, until `close`. Requires that there is no stream.
  bool watch_backlog(int rank, flush_watch& watch);

  /// Adopts a stream that has been accepted. Returns the acceptor's or the stream's error, if any.
  error update();

  /// Stops accepting, and closes the stream if there is one.
  void close(const error& cause);

  /// Returns the rank at the other end of the stream, which must exist.
  int peer() const noexcept { return comm_.ranks->rank_of(stream_.in_mesh()->peer); }

  /// Returns `peer` if there is a stream, or else the one rank that it waits to accept one from.
  std::optional<int> other_end() const noexcept;

 private:
  void adopt_accepted() noexcept;
  void cancel_accept() noexcept;

  engine& engine_;
  comm_state& comm_;
  stream stream_;
  mesh::stream_acceptor acceptor_;
};

}  // namespace convene::comm
