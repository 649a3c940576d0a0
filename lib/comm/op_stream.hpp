#pragma once

#include <optional>

#include "comm/stream.hpp"

namespace convene::comm {

/// The stream of a composed operation, if it has one. Events on it make the operation runnable.
class op_stream {
 public:
  op_stream(engine& owner, comm_state& comm, mesh::operation& user) noexcept
      : engine_(owner), comm_(comm) {
    acceptor_.user = &user;
  }

  explicit operator bool() const noexcept { return static_cast<bool>(stream_); }
  const stream* operator->() const noexcept { return &stream_; }

  /// Takes `s`. It is closed when the operation ends, with the operation's error if any.
  void adopt(stream s) noexcept;
  stream release() noexcept;

  /// Opens a stream, and adopts it.
  void open(int rank, const stream_topic& topic) {
    adopt(stream::open(engine_, comm_, rank, topic));
  }

  /// Starts to accept a stream from one rank, or else from any, and adopts it when it comes. Throws
  /// `exception` if none can. `outlasts_peers`: it goes on even when no other rank is left.
  void accept(std::optional<int> from, const stream_topic& topic, bool outlasts_peers = false);

  /// Fails the operation if its communicator breaks, for one with no stream or sub-operation.
  void watch_context();

  /// Adopts a stream that has been accepted. Returns the acceptor's or the stream's error, if any.
  error update();

  /// Stops accepting, and closes the stream if there is one.
  void close(const error& cause);

  /// The rank at the other end of the stream that it has.
  int peer() const noexcept { return comm_.ranks->rank_of(stream_.in_mesh()->peer); }

  /// That rank, or the one whose stream it waits to accept.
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
