#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/clock.hpp"
#include "core/descriptor.hpp"
#include "core/tcp_state.hpp"

namespace convene::core {

/// Ends TCP connections whose far end is gone, but which would never end by themselves: because a
/// forked child holds the socket, or because the host is silent.
///
/// Each has a lifeline, a second connection that carries nothing. The kernel probes it, which it
/// would not do while data was unacknowledged, and answers for a process that is busy or stopped.
/// When it breaks, the guarded socket is shut down, so its reader gets what has arrived and then
/// the end of the stream.
class lifelines {
 public:
  using key = std::uint64_t;

  /// A silent host is noticed within `liveness`, or about 2 s if that is longer.
  explicit lifelines(std::chrono::nanoseconds liveness);

  /// Takes a connection whose far end is being added to the peer's lifelines.
  void add(key id, descriptor connection);

  /// Ties `socket` to a lifeline, until `drop`. Returns false if there is no such lifeline.
  bool guard(key id, int socket);

  /// Call before closing the guarded socket.
  void drop(key id) noexcept;

  /// Call when `fd` is readable, or more often.
  void check();
  int fd() const noexcept { return events_.get(); }

  /// Why the socket was shut down, as in "its process ended"; empty if it was not.
  std::string_view verdict(key id) const noexcept;

 private:
  struct line {
    tcp_name name;
    std::shared_ptr<void> holder;
    int guarded = -1;
    std::string_view cause = {};  // Set once it has broken.
    bool cut = false;
    std::uint64_t received = 0;  // By the guarded socket, when it was last found empty.
    time_point quiet_since = never;
    time_point overdue_since = never;
  };

  void set_timer() noexcept;
  void audit();
  void on_break(key id, bool failed);
  static bool has_gone_quiet(line& l);
  static void cut(line& l) noexcept;

  std::chrono::milliseconds patience_;
  tcp_inspector inspector_;
  descriptor events_;
  descriptor timer_;
  std::unordered_map<key, line> lines_;
  std::vector<key> draining_;  // Broken, while data may still be on its way.
  std::vector<key> unaudited_;
  time_point next_audit_ = never;
};

}  // namespace convene::core
