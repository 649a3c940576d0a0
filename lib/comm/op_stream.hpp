#pragma once

#include <optional>

#include "comm/comm_state.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

/// The stream of a composed operation, if it has one. Events on it make the operation runnable.
class op_stream {
 public:
  op_stream(mesh::protocol& protocol, comm_state& comm, mesh::operation& user) noexcept
      : protocol_(protocol), comm_(comm) {
    acceptor_.user = &user;
  }

  explicit operator bool() const noexcept { return stream_ != nullptr; }
  mesh::stream& operator*() const noexcept { return *stream_; }
  mesh::stream* operator->() const noexcept { return stream_; }

  /// Takes `s`. It is closed when the operation ends, with the operation's error if any.
  void adopt(mesh::stream& s) noexcept;
  mesh::stream& release() noexcept;

  /// Starts to accept a stream, which it adopts when one comes. Throws `exception` if none can.
  void accept(int from, const mesh::stream_topic& topic, bool outlasts_peers = false);

  /// Fails the operation if its communicator breaks, for one with no stream or sub-operation.
  void watch_context();

  /// Adopts a stream that has been accepted. Returns the acceptor's or the stream's error, if any.
  error update();

  /// Stops accepting, and closes the stream if there is one.
  void close(const error& cause);

  /// The rank at the other end, or the one whose stream it waits to accept.
  std::optional<int> other_end() const noexcept;

 private:
  void adopt_accepted() noexcept;
  void cancel_accept() noexcept;

  mesh::protocol& protocol_;
  comm_state& comm_;
  mesh::stream* stream_ = nullptr;
  mesh::stream_acceptor acceptor_;
};

}  // namespace convene::comm
