#include "net/keepalives.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <span>

namespace convene::net {
namespace {

using namespace std::chrono_literals;

// A keepalive connection's end can overtake data that the peer's kernel is still sending, so the
// guarded socket must be quiet this long before it is shut down. The period outlasts a
// retransmission, and keeps the promise that a dead process is noticed within a second.
constexpr auto quiet_period = 500ms;
constexpr auto look_interval = 25ms;
constexpr int probe_intervals = 8;
constexpr int most_probes = 127;  // The kernel's limit.
constexpr int audits_per_check = 32;
// A silent peer gets this much longer: if this machine was paused, a probe has yet to be answered.
constexpr auto second_look = 200ms;

constexpr keepalives::key timer_key = ~keepalives::key{0};

/// How long a peer may be silent; 0 for no limit.
std::chrono::milliseconds timeout_for(std::chrono::nanoseconds liveness) noexcept {
  if (liveness == std::chrono::nanoseconds::max()) return 0s;
  constexpr auto longest_interval = 32767s;  // The kernel's limit.
  // The kernel's timers may be late by an eighth. The least is 1 s to probe and 1 s to time out.
  return std::clamp<std::chrono::milliseconds>(
      std::chrono::floor<std::chrono::milliseconds>(liveness / 8 * 7), 2s,
      probe_intervals * longest_interval);
}

/// Renumbers `connection` above the other descriptors. A dying process closes its descriptors from
/// the highest down, and a GPU's can take seconds. If the guarded socket closed first, the peer
/// would take the pause before the keepalive connection's end for a failed link.
core::descriptor move_up(core::descriptor connection) noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto floor = static_cast<int>(std::min<rlim_t>(limit.rlim_cur / 2, FD_SETSIZE));
  core::descriptor moved(fcntl(connection.get(), F_DUPFD_CLOEXEC, floor));
  return std::move(moved ? moved : connection);
}

/// Reads why a keepalive connection has ended. `recv` reports a FIN even if a reset has followed
/// it, and reports an error only once.
core::disconnection read_end(int socket) noexcept {
  std::int32_t dead_peer = core::no_peer;
  const ssize_t size = recv(socket, &dead_peer, sizeof dead_peer, MSG_DONTWAIT);
  if (size >= 0) return size == 0 ? core::process_ended : core::links_closed(dead_peer);
  return errno == ECONNRESET ? core::connection_reset : core::host_silent;
}

void watch(const core::descriptor& set, int fd, std::uint32_t events, keepalives::key id) {
  epoll_event event{.events = events, .data = {.u64 = id}};
  if (epoll_ctl(set.get(), EPOLL_CTL_ADD, fd, &event) != 0)
    core::raise_errno("cannot watch a keepalive connection");
}

}  // namespace

keepalives::keepalives(std::chrono::nanoseconds liveness)
    : timeout_(timeout_for(liveness)),
      probe_interval_(
          std::max(std::chrono::floor<std::chrono::seconds>(timeout_ / probe_intervals), 1s)),
      events_(epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set"),
      timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "cannot create a timer") {
  watch(events_, timer_.get(), EPOLLIN | EPOLLET, timer_key);
  if (timeout_ > 0s) next_audit_ = core::clock::now() + timeout_ / 2;
  set_timer();
}

keepalives::~keepalives() {
  for (const auto& [id, kept] : entries_) {
    if (!kept.resets_on_close)
      send(kept.socket.get(), &dead_peer_, sizeof dead_peer_, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

void keepalives::add(key id, core::descriptor connection) {
  if (id == timer_key || entries_.contains(id)) return;
  const entry& e = entries_.try_emplace(id, move_up(std::move(connection))).first->second;
  if (timeout_ > 0s) {
    // If `audit` can see the connection, it decides on the timeout, and the kernel only probes.
    const bool audited = inspector_.silence_of(e.name).has_value();
    keep_alive(e.socket.get(), probe_interval_,
               audited ? most_probes : static_cast<int>(timeout_ / probe_interval_) - 1);
  }
  watch(events_, e.socket.get(), EPOLLRDHUP | EPOLLONESHOT, id);
}

bool keepalives::guard(key id, int socket) {
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.guarded >= 0) return false;
  found->second.guarded = socket;
  return true;
}

void keepalives::reset_on_close(key id) noexcept {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  const linger resets{.l_onoff = 1, .l_linger = 0};
  setsockopt(found->second.socket.get(), SOL_SOCKET, SO_LINGER, &resets, sizeof resets);
  found->second.resets_on_close = true;
}

void keepalives::drop(key id) noexcept {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  reset_on_close(id);
  const int socket = found->second.socket.get();
  epoll_ctl(events_.get(), EPOLL_CTL_DEL, socket, nullptr);  // A child may hold it until its exec.
  entries_.erase(found);
  std::erase(draining_, id);
}

void keepalives::await_outcome(key id) {
  if (!entries_.at(id).outcome) draining_.push_back(id);
  set_timer();
}

std::optional<core::disconnection> keepalives::outcome(key id) const noexcept {
  const auto found = entries_.find(id);
  return found != entries_.end() ? found->second.outcome : std::nullopt;
}

void keepalives::check() {
  std::array<epoll_event, 64> ready;
  const int count = epoll_wait(events_.get(), ready.data(), ready.size(), 0);
  if (count <= 0) return;
  for (const epoll_event& event : std::span(ready).first(static_cast<std::size_t>(count))) {
    const key id = event.data.u64;  // The struct is packed, so no reference may point into it.
    if (entries_.contains(id)) on_break(id, read_end(entries_.at(id).socket.get()));
  }
  std::erase_if(draining_, [this](key id) {
    entry& e = entries_.at(id);
    if (!e.is_shut_down && has_gone_quiet(e)) shut_down(e);
    return e.is_shut_down;
  });
  audit();
  set_timer();
}

void keepalives::set_timer() noexcept {
  const core::time_point now = core::clock::now();
  core::time_point due = unaudited_.empty() ? next_audit_ : now;
  if (!draining_.empty()) due = std::min(due, now + look_interval);
  if (due == core::never) return;
  const std::chrono::nanoseconds delay = std::max<std::chrono::nanoseconds>(due - now, 1ms);
  const itimerspec once{.it_interval = {}, .it_value = {delay / 1s, (delay % 1s).count()}};
  timerfd_settime(timer_.get(), 0, &once, nullptr);
}

/// Checks how long each peer has been silent, about twice in each `timeout_`. The kernel's own
/// timeout is unreliable: it fires when the job's traffic crowds out the probes, and never fires
/// behind a stuck transmit queue, since a probe that this host drops is not counted.
void keepalives::audit() {
  const core::time_point now = core::clock::now();
  if (unaudited_.empty() && now >= next_audit_) {
    next_audit_ = now + timeout_;
    for (const auto& [id, kept] : entries_) unaudited_.push_back(id);
  }
  for (int count = 0; count < audits_per_check && !unaudited_.empty(); ++count) {
    const auto found = entries_.find(unaudited_.back());
    unaudited_.pop_back();
    if (found != entries_.end() && !found->second.outcome) audit(found->first, found->second, now);
  }
}

void keepalives::audit(key id, entry& e, core::time_point now) {
  auto silence = inspector_.silence_of(e.name).value_or(0ms);
  if (e.guarded >= 0) silence = std::min(silence, traffic_of(e.guarded).silence);
  // A healthy keepalive connection is silent between its probes.
  const std::chrono::milliseconds stall = (timeout_ + probe_interval_) / 2;
  if (silence >= stall && !std::exchange(e.is_stalled, true)) stalled_.push_back(id);
  if (silence < timeout_) {
    e.overdue_since = core::never;
    next_audit_ = std::min(next_audit_, now + (silence < stall ? stall : timeout_) - silence);
  } else if (now >= core::after(e.overdue_since, second_look)) {
    on_break(id, core::host_silent);
  } else {
    e.overdue_since = std::min(e.overdue_since, now);
    next_audit_ = std::min(next_audit_, e.overdue_since + second_look);
  }
}

/// Called when keepalive connection `id` has ended or timed out.
void keepalives::on_break(key id, const core::disconnection& cause) {
  entry& e = entries_.at(id);
  if (e.guarded < 0) return drop(id);
  if (e.outcome) return;
  e.outcome = cause;
  // More data may be coming if the peer has gone, or if unread input is blocking the peer's kernel.
  if (!cause.peer_is_gone && !has_input(e.guarded)) return shut_down(e);
  draining_.push_back(id);
}

/// Whether the guarded socket has received nothing for `quiet_period`. Only time with an empty
/// receive buffer counts, since a full one keeps the peer's kernel from sending.
bool keepalives::has_gone_quiet(entry& e) {
  const tcp_traffic traffic = traffic_of(e.guarded);
  const core::time_point now = core::clock::now();
  const bool arrived = traffic.bytes_received != e.received;
  e.received = traffic.bytes_received;
  if (has_input(e.guarded)) {
    e.quiet_since = core::never;
  } else if (arrived || e.quiet_since == core::never) {
    e.quiet_since = now;
  }
  return now >= core::after(e.quiet_since, quiet_period + 2 * traffic.round_trip);
}

void keepalives::shut_down(entry& e) noexcept {
  shutdown(e.guarded, SHUT_RDWR);
  e.is_shut_down = true;
  if (!e.outcome) e.outcome = core::connection_reset;  // Only the guarded socket has ended.
}

}  // namespace convene::net
