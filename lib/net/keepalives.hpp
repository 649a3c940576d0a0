#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/clock.hpp"
#include "core/descriptor.hpp"
#include "core/disconnection.hpp"
#include "core/fork.hpp"
#include "net/tcp_state.hpp"

namespace convene::net {

/// Ends TCP connections whose peer is lost, but which would never end by themselves: because a
/// forked child of the peer holds the socket, or because the peer's host is silent.
///
/// Each such socket is guarded by a keepalive connection: a second connection to the peer, which
/// carries no data because the kernel sends no probes while data is unacknowledged. The peer's
/// kernel answers the probes even if its process is busy or stopped. When the keepalive connection
/// ends, the guarded socket is shut down, so its reader gets what has arrived and then the end.
///
/// A keepalive connection also tells a death from a failed link. A rank that gives up on one peer
/// resets that connection, so a FIN proves that its sender has gone for good. A message before
/// the FIN means that the sender has closed all its links, and none that its process has ended.
class keepalives {
 public:
  using key = std::uint64_t;

  /// A silent host is noticed within `liveness`, or about 2 s if that is longer.
  explicit keepalives(std::chrono::nanoseconds liveness);

  keepalives(keepalives&&) = default;
  keepalives& operator=(keepalives&&) = default;

  /// Tells each remaining peer that this rank has closed its links.
  ~keepalives();

  /// Sets the `dead_peer` of the outcome that the destructor causes at each peer.
  void report_on_close(int dead_peer) noexcept { dead_peer_ = dead_peer; }

  /// Takes over `connection`, or closes it if `id` is in use. The peer adds the other end.
  void add(key id, core::descriptor connection);

  /// Makes connection `id` guard `socket`, which stays the caller's, until `drop`. Returns false if
  /// there is no such connection, or if it guards a socket already.
  bool guard(key id, int socket);

  /// Makes the connection end with a reset, and no message, whenever and however it is closed.
  void reset_on_close(key id) noexcept;

  /// Resets the keepalive connection. Call before closing the guarded socket.
  void drop(key id) noexcept;

  /// Call it when the guarded socket has ended. A later `check` then sets the `outcome`.
  void await_outcome(key id);

  /// Handles ended connections and timers. Call it when `fd` is readable, or more often.
  void check();
  int fd() const noexcept { return events_.get(); }

  /// Why the link has ended; empty until that is known.
  std::optional<core::disconnection> outcome(key id) const noexcept;

  /// The connections that have stalled since the last call, by being silent for over half of the
  /// timeout. Each connection is reported at most once.
  std::vector<key> take_stalled() noexcept { return std::exchange(stalled_, {}); }

 private:
  struct entry {
    explicit entry(core::descriptor connection)
        : name(name_of(connection.get())), socket(std::move(connection)) {}

    tcp_name name;
    core::close_on_fork socket;
    int guarded = -1;
    std::optional<core::disconnection> outcome;
    bool is_stalled = false;
    bool is_shut_down = false;
    bool resets_on_close = false;
    std::uint64_t received = 0;  // The guarded socket's byte count at the last `has_gone_quiet`.
    core::time_point quiet_since = core::never;
    core::time_point overdue_since = core::never;  // When its silence passed `timeout_`.
  };

  void set_timer() noexcept;
  void audit();
  void audit(key id, entry& e, core::time_point now);
  void on_break(key id, const core::disconnection& cause);
  static bool has_gone_quiet(entry& e);
  static void shut_down(entry& e) noexcept;

  std::chrono::milliseconds timeout_;
  std::chrono::seconds probe_interval_;
  tcp_inspector inspector_;
  core::descriptor events_;
  core::descriptor timer_;
  std::unordered_map<key, entry> entries_;
  std::vector<key> draining_;  // Entries of which only one of the two sockets has ended so far.
  std::vector<key> stalled_;
  std::vector<key> unaudited_;  // Entries that the audit in progress has yet to visit.
  core::time_point next_audit_ = core::never;
  std::int32_t dead_peer_ = core::no_peer;  // The whole of the destructor's message.
};

}  // namespace convene::net
