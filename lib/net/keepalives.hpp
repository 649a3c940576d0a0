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

/// Ends TCP connections whose far end is gone, but which would never end by themselves: because a
/// forked child holds the socket, or because the host is silent.
///
/// Each is guarded by a keepalive connection, a second one that carries no data. The kernel probes
/// it, which it would not do while data was unacknowledged, and answers for a process that is busy
/// or stopped. When the keepalive connection ends, the guarded socket is shut down, so its reader
/// gets what has arrived and then the end of the stream.
///
/// A keepalive connection also tells a death from a failed link. A rank that goes on always resets
/// it, so an orderly end proves that the peer has gone for good: with a byte before it if the peer
/// has closed all its links, and with none if its process has ended.
class keepalives {
 public:
  using key = std::uint64_t;

  /// A silent host is noticed within `liveness`, or about 2 s if that is longer.
  explicit keepalives(std::chrono::nanoseconds liveness);

  keepalives(keepalives&&) = default;
  keepalives& operator=(keepalives&&) = default;

  /// Tells the peers that remain that this rank has closed.
  ~keepalives();

  /// Takes a connection whose far end is being added to the peer's `keepalives`.
  void add(key id, core::descriptor connection);

  /// Has connection `id` guard `socket`, until `drop`. Returns false if it is absent or in use.
  bool guard(key id, int socket);

  /// Resets the keepalive connection. Call before closing the guarded socket.
  void drop(key id) noexcept;

  /// Says that the guarded socket has ended, so that there will soon be an `outcome`.
  void await_outcome(key id);

  /// Call when `fd` is readable, or more often.
  void check();
  int fd() const noexcept { return events_.get(); }

  /// Why the link has ended; empty until that is known.
  std::optional<core::disconnection> outcome(key id) const noexcept;

  /// The connections that have become silent for over half of the timeout since the last call.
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
    std::uint64_t received = 0;  // By the guarded socket, when it was last found empty.
    core::time_point quiet_since = core::never;
    core::time_point overdue_since = core::never;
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
  std::vector<key> draining_;  // Only one of the entry's two sockets has ended so far.
  std::vector<key> stalled_;
  std::vector<key> unaudited_;
  core::time_point next_audit_ = core::never;
};

}  // namespace convene::net
