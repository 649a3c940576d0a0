#pragma once

#include <functional>
#include <memory>

#include <asio/posix/stream_descriptor.hpp>

#include "core/fork.hpp"
#include "core/log.hpp"
#include "core/scope.hpp"
#include "net/socket.hpp"

namespace convene::net {

/// Accepts connections on a listening socket, in such a way that stray ones cannot exhaust it.
///
/// It holds only a few connections that have yet to authenticate; the rest wait in the
/// kernel. To make room it drops those that have said nothing, and those that have had ample time
/// to finish. So clients try again when they are dropped.
class acceptor {
  struct pending_set;

 public:
  /// A connection, which may be dropped until it is admitted.
  class pending_connection {
   public:
    pending_connection(std::shared_ptr<pending_set> set, stream_socket socket,
                       core::time_point due);
    pending_connection(const pending_connection&) = delete;
    pending_connection& operator=(const pending_connection&) = delete;
    ~pending_connection() { leave_pending(); }

    stream_socket& socket() noexcept { return socket_; }

    /// Notes that its first message was valid, which gives it more time for the next.
    void note_greeting() noexcept;

    /// Takes the listener's part in a `handshake`, and throws unless the caller proves itself.
    asio::awaitable<handshake> challenge(const credentials& own);

    stream_socket admit();

    /// If its next message is more than `leeway` late, shuts it down, which ends its handler.
    void drop_if_overdue(std::chrono::seconds leeway) noexcept;

   private:
    void leave_pending() noexcept;

    std::shared_ptr<pending_set> pending_;
    stream_socket socket_;
    core::time_point due_;  // For its next message.
    bool dropped_ = false;
  };

  /// Serves one connection. A `std::system_error` from it drops only that connection, unless it is
  /// `limit_exceeded`: this process has run out of something.
  using handler = std::function<asio::awaitable<void>(pending_connection&)>;

  /// `listener` is from `listen`. Its tasks run in `tasks`.
  acceptor(core::scope& tasks, core::descriptor listener, core::logger log);
  acceptor(const acceptor&) = delete;
  acceptor& operator=(const acceptor&) = delete;
  ~acceptor();

  /// Starts accepting.
  void open(handler serve);

 private:
  asio::awaitable<void> accept_loop();
  asio::awaitable<void> run_handler(std::unique_ptr<pending_connection> connection);
  asio::awaitable<void> sweep();
  void receive(core::descriptor socket, int family);
  void drop_overdue(std::chrono::seconds leeway) noexcept;

  core::scope& tasks_;
  const core::process_stamp maker_;
  const core::logger log_;
  const std::size_t capacity_;
  asio::posix::stream_descriptor listener_;
  handler serve_;
  std::shared_ptr<pending_set> pending_;  // Pending connections may outlive the acceptor.
};

}  // namespace convene::net
