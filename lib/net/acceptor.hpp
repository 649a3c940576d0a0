#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <asio/posix/stream_descriptor.hpp>

#include "core/fork.hpp"
#include "core/log.hpp"
#include "core/scope.hpp"
#include "net/socket.hpp"

namespace convene::net {

/// Owns a listening socket, and runs a handler for each connection. It keeps strangers from
/// exhausting the process's descriptors, or holding up the ranks, with idle connections.
///
/// Only a few connections may be pending, that is, accepted but not authenticated; the rest wait in
/// the kernel's queue. To make room, the acceptor drops those whose next message is overdue. That
/// may hit a slow but genuine client, so clients must retry when they are dropped.
class acceptor {
 public:
  class pending_connection;
  using pending_set = std::vector<pending_connection*>;

  /// An accepted connection, which the acceptor may drop until its handler calls `admit`.
  class pending_connection {
   public:
    pending_connection(std::shared_ptr<pending_set> set, stream_socket socket,
                       core::time_point due);
    pending_connection(const pending_connection&) = delete;
    pending_connection& operator=(const pending_connection&) = delete;
    ~pending_connection() { std::erase(*pending_, this); }

    stream_socket& socket() noexcept { return socket_; }

    /// Call it after a valid message from the client. It extends the deadline for the next one.
    void note_greeting() noexcept;

    /// Runs the listener's side of a `handshake`. Throws unless the caller proves the secret.
    asio::awaitable<handshake> challenge(const credentials& own);

    /// Hands over the socket, and frees its pending slot. Throws if it has been dropped.
    stream_socket admit();

    /// Shuts the socket down, which ends its handler, if a message is more than `leeway` late.
    void drop_if_overdue(std::chrono::seconds leeway) noexcept;

   private:
    std::shared_ptr<pending_set> pending_;
    stream_socket socket_;
    core::time_point due_;  // The deadline for the client's next message.
    bool dropped_ = false;
  };

  /// Serves one connection. A `std::system_error` from the handler drops only that connection,
  /// except for `limit_exceeded`, which means that this process lacks a resource.
  using handler = std::function<asio::awaitable<void>(pending_connection&)>;

  /// `listener` comes from `listen`. The acceptor's coroutines, and the handlers, run in `tasks`.
  acceptor(core::scope& tasks, core::descriptor listener, core::logger log);
  acceptor(const acceptor&) = delete;
  acceptor& operator=(const acceptor&) = delete;
  ~acceptor();

  /// What a lack of descriptors or memory does: a group that is forming should fail, but a port
  /// that stays open should outlast it.
  enum class on_shortage { fail, wait };

  /// Starts accepting.
  void open(handler serve, on_shortage policy = on_shortage::fail);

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
  on_shortage policy_ = on_shortage::fail;
  std::shared_ptr<pending_set> pending_;  // Pending connections may outlive the acceptor.
};

}  // namespace convene::net
