#include "link/tcp.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>
#include <unordered_map>
#include <utility>

#include "link/frame_reader.hpp"
#include "link/frame_writer.hpp"
#include "link/socket_driver.hpp"
#include "link/tls_stream.hpp"
#include "net/tcp_state.hpp"

namespace convene::link {
namespace {

constexpr std::size_t payload_limit = std::size_t{256} << 10;
constexpr std::size_t frames_per_call = 32;
// One call has under two full payloads, and each frame adds its head and two partial runs.
static_assert(2 * payload_limit / kernels::buffer_cursor::long_run + 3 * frames_per_call <=
              UIO_MAXIOV);
// For TCP_NOTSENT_LOWAT. An urgent frame cannot overtake bytes that the kernel has queued, and by
// default it queues megabytes. Bytes in flight do not count, so the TCP window is not reduced.
constexpr int max_unsent = 128 << 10;
// With this few peers, trying to read each costs less than asking which is readable.
constexpr std::size_t blind_read_peers = 2;
// A socket that is watched costs each packet a twentieth more. So one that is read blindly is no
// longer watched after this many reads with no sleep, which pay for watching it again.
constexpr unsigned reads_before_ignoring = 32;
// From this many peers, batching the calls makes up for most of io_uring's overhead
// (docs/performance.md).
constexpr std::size_t uring_peers = 12;

bool would_block(ssize_t result) noexcept { return result == -EAGAIN || result == -EINTR; }

std::size_t total_size(const msghdr& message) noexcept {
  std::size_t size = 0;
  for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) size += part.iov_len;
  return size;
}

struct tcp_peer {
  int fd() const noexcept { return connection.socket.get(); }
  net::keepalives::key keepalive() const noexcept {
    return static_cast<net::keepalives::key>(connection.peer);
  }

  tcp_connection connection;
  frame_reader reader;
  std::optional<tls_stream> tls = {};
  frame_writer writer = {};
  unsigned reads_awake = 0;
  bool readable = false;
  bool writable = true;
  bool is_open = true;           // False once shut down. The socket stays until `close`.
  bool may_be_in_frame = false;  // The last write was partial, so `write_last` must skip this peer.
};

std::unique_ptr<socket_driver> choose_driver(io_kind io, std::size_t peers,
                                             const core::logger& log) {
  if (io == io_kind::uring || (io == io_kind::automatic && peers >= uring_peers)) {
    try {
      auto driver = make_uring_driver(peers + 1);
      log(log_level::info, "TCP runs on io_uring");
      return driver;
    } catch (const exception& refused) {
      if (io == io_kind::uring) throw;
      log(log_level::info, "{}", refused.what());
    }
  }
  log(log_level::info, "TCP runs on epoll");
  return make_epoll_driver();
}

/// Each `write` or `read` prepares at most one call for each socket, has the socket driver make
/// them all, and then handles the results.
class tcp_transport final : public transport {
 public:
  tcp_transport(endpoint& owner, std::vector<tcp_connection> connections,
                net::keepalives keepalives, std::unique_ptr<socket_driver> driver)
      : owner_(owner), keepalives_(std::move(keepalives)), driver_(std::move(driver)) {
    peers_.reserve(connections.size());
    for (tcp_connection& connection : connections) {
      const int peer = connection.peer;
      peers_.push_back({std::move(connection), frame_reader(owner, peer, payload_limit)});
      if (tcp_peer& c = peers_.back(); c.connection.tls)
        c.tls.emplace(owner, peer, std::move(c.connection.tls));
      by_peer_[peer] = by_fd_[peers_.back().fd()] = &peers_.back();
      setsockopt(peers_.back().fd(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &max_unsent,
                 sizeof max_unsent);
      driver_->want(peers_.back().fd(), direction::in);
    }
  }

  ~tcp_transport() override {
    for (tcp_peer& c : peers_) {
      if (!c.is_open) continue;
      // Closing with unread input resets the connection, and discards what is still to be sent.
      recv(c.fd(), nullptr, std::size_t{1} << 30, MSG_DONTWAIT | MSG_TRUNC);
      shut_down(c);
    }
  }

  std::string_view name(int peer) const noexcept override {
    return by_peer_.at(peer)->tls ? "tls" : "tcp";
  }
  std::size_t max_payload() const noexcept override { return payload_limit; }
  int descriptor() const noexcept override { return driver_->descriptor(); }

  bool write() override {
    serve_writers(
        [this](int peer, std::size_t& total) { return prepare_write(*by_peer_[peer], total); });
    return run_calls(direction::out, &tcp_transport::finish_write);
  }

  bool read() override {
    const bool blind = peers_.size() <= blind_read_peers;
    bool woken = (!blind || has_blocked_writer()) && collect();
    if (!ended_.empty()) woken |= close_ended();
    std::size_t total = 0;
    for (std::size_t visits = peers_.size(); visits > 0 && total < step_bytes; --visits) {
      if (++next_reader_ >= peers_.size()) next_reader_ = 0;
      tcp_peer& c = peers_[next_reader_];
      if (c.is_open && (blind || c.readable))
        total += add_call(c, c.tls ? c.tls->prepare_read() : c.reader.prepare());
    }
    return run_calls(direction::in, &tcp_transport::finish_read) || woken;
  }

  void check() override {
    keepalives_.check();
    for (const net::keepalives::key peer : keepalives_.take_stalled())
      owner_.stalled(static_cast<int>(peer));
  }

  bool prepare_to_sleep() override {
    driver_->want(keepalives_.fd(), direction::in);
    for (const tcp_peer& c : peers_) {
      if (c.is_open) driver_->want(c.fd(), direction::in);
    }
    // `write` can use up `step_bytes` on calls that would block, and never reach a writable peer.
    return !collect() && std::ranges::none_of(peers_, &tcp_peer::readable) &&
           std::ranges::none_of(
               ended_, [this](const tcp_peer* c) { return outcome_for(*c).has_value(); }) &&
           std::ranges::none_of(writers(), [this](int peer) { return by_peer_[peer]->writable; });
  }

  void wake() override {
    for (tcp_peer& c : peers_) c.reads_awake = 0;
  }

  void write_last(const frame_head& head) noexcept override {
    for (tcp_peer& c : peers_) {
      if (!c.is_open || c.may_be_in_frame) continue;
      iovec plain{const_cast<frame_head*>(&head), sizeof head};
      for (const iovec& part : c.tls ? c.tls->prepare_last(head) : std::span(&plain, 1))
        send(c.fd(), part.iov_base, part.iov_len, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }

  void reset_on_close(int peer) override {
    keepalives_.reset_on_close(static_cast<net::keepalives::key>(peer));
  }

  void report_on_close(int dead_peer) noexcept override { keepalives_.report_on_close(dead_peer); }

  /// Bytes that the peer's kernel has acknowledged are safe from a reset. TLS records are a little
  /// longer than their frames, so with TLS this overestimates, which is safe.
  std::size_t undelivered(int peer) override {
    const tcp_peer& c = *by_peer_[peer];
    return c.is_open ? net::unacknowledged(c.fd()) : 0;
  }

 private:
  bool has_blocked_writer() {
    return std::ranges::any_of(writers(), [this](int peer) { return !by_peer_[peer]->writable; });
  }

  /// Updates each peer's `readable` and `writable`. Returns whether anything has become ready.
  bool collect() {
    ready_.clear();
    driver_->collect(ready_);
    bool changed = false;
    for (const readiness& event : ready_) {
      if (event.fd == keepalives_.fd()) {
        check();
        changed = true;
        continue;
      }
      tcp_peer& c = *by_fd_[event.fd];
      bool& flag = event.way == direction::in ? c.readable : c.writable;
      if (c.is_open && !std::exchange(flag, true)) changed = true;
    }
    return changed;
  }

  /// Queues a call for `run_calls`, and returns the most bytes that it can move.
  std::size_t add_call(tcp_peer& c, std::span<iovec> parts) {
    socket_call& call = calls_.emplace_back();
    call.fd = c.fd();
    call.message.msg_iov = parts.data();
    call.message.msg_iovlen = parts.size();
    called_.push_back(&c);
    return total_size(call.message);
  }

  /// Makes the queued calls, and passes each to `finish`. Returns whether any made progress.
  bool run_calls(direction way, bool (tcp_transport::*finish)(tcp_peer&, const socket_call&)) {
    if (calls_.empty()) return false;
    driver_->run(way, calls_);
    // Done for all calls first, since `finish` may throw, and `write_last` then relies on the flag.
    for (std::size_t i = 0; way == direction::out && i < calls_.size(); ++i) {
      if (calls_[i].result > 0)
        called_[i]->may_be_in_frame =
            !std::cmp_equal(calls_[i].result, total_size(calls_[i].message));
    }
    bool progress = false;
    for (std::size_t i = 0; i < calls_.size(); ++i)
      progress |= (this->*finish)(*called_[i], calls_[i]);
    calls_.clear();
    called_.clear();
    return progress;
  }

  /// The `serve` of `serve_writers`. A closed link asks `outgoing` too, so as to leave `writers`.
  bool prepare_write(tcp_peer& c, std::size_t& total) {
    if (!c.writable && c.connection.socket) return true;
    const std::span<iovec> parts = c.tls ? c.tls->prepare_write() : gather_frames(c);
    if (parts.empty()) return false;
    total += add_call(c, parts);
    return true;
  }

  std::span<iovec> gather_frames(tcp_peer& c) {
    const std::size_t count = owner_.outgoing(c.connection.peer, frames_, payload_limit);
    return c.writer.prepare(std::span(frames_).first(count));
  }

  bool finish_write(tcp_peer& c, const socket_call& call) {
    const auto taken = static_cast<std::size_t>(std::max<ssize_t>(call.result, 0));
    if (c.tls) {
      c.tls->commit_write(taken);
    } else if (taken > 0) {
      owner_.written(c.connection.peer, taken);
    }
    if (std::cmp_equal(call.result, total_size(call.message))) return true;
    c.writable = false;
    if (call.result >= 0 || would_block(call.result)) {
      driver_->want(c.fd(), direction::out);
      return call.result > 0;
    }
    // The write has failed, but the peer may have left in good order. So the link ends only when
    // `read` has delivered all that the peer sent.
    shutdown(c.fd(), SHUT_RDWR);
    c.readable = true;
    return true;
  }

  bool finish_read(tcp_peer& c, const socket_call& call) {
    if (call.result <= 0 && !would_block(call.result)) return end(c);
    c.readable = std::cmp_equal(call.result, total_size(call.message));
    if (!c.readable && peers_.size() > blind_read_peers) driver_->want(c.fd(), direction::in);
    if (call.result < 0) return false;
    if (peers_.size() <= blind_read_peers && ++c.reads_awake % reads_before_ignoring == 0)
      driver_->ignore_input(c.fd());
    const auto arrived = static_cast<std::size_t>(call.result);
    std::optional<core::disconnection> fault;
    if (c.tls) {
      fault = c.tls->commit_read(arrived, c.reader);
    } else if (!c.reader.commit(arrived)) {
      fault = core::malformed_frame;
    }
    if (fault) {
      shut_down(c);
      close(c, *fault);
    }
    return true;
  }

  void shut_down(tcp_peer& c) {
    shutdown(c.fd(), SHUT_RDWR);  // Unlike close, this works even if a child holds the socket.
    driver_->forget(c.fd());
    c.is_open = false;
    c.readable = c.writable = false;
  }

  /// Called when the data connection has ended. A process that dies with unread input resets it
  /// just as a failed link does, so only the keepalive connection can give the cause.
  bool end(tcp_peer& c) {
    shut_down(c);
    keepalives_.await_outcome(c.keepalive());
    ended_.push_back(&c);
    check();
    close_ended();
    return true;
  }

  std::optional<core::disconnection> outcome_for(const tcp_peer& c) const noexcept {
    return keepalives_.outcome(c.keepalive());
  }

  /// Closes the ended links whose outcome is known. Returns whether there were any.
  bool close_ended() {
    return std::erase_if(ended_, [this](tcp_peer* c) {
             const std::optional<core::disconnection> outcome = outcome_for(*c);
             if (outcome) close(*c, *outcome);
             return outcome.has_value();
           }) > 0;
  }

  void close(tcp_peer& c, const core::disconnection& why) {
    keepalives_.drop(c.keepalive());
    c.connection.socket = {};
    c.tls.reset();
    owner_.disconnected(c.connection.peer, why);
  }

  endpoint& owner_;
  net::keepalives keepalives_;
  std::unique_ptr<socket_driver> driver_;
  std::vector<tcp_peer> peers_;
  std::unordered_map<int, tcp_peer*> by_peer_;
  std::unordered_map<int, tcp_peer*> by_fd_;
  std::vector<tcp_peer*> ended_;  // Links that are shut down, and wait for `outcome_for`.
  std::size_t next_reader_ = 0;

  std::array<frame, frames_per_call> frames_;
  std::vector<socket_call> calls_;
  std::vector<tcp_peer*> called_;  // The peer of each of `calls_`.
  std::vector<readiness> ready_;
};

}  // namespace

std::unique_ptr<transport> make_tcp_transport(endpoint& owner,
                                              std::vector<tcp_connection> connections,
                                              net::keepalives keepalives, io_kind io,
                                              const core::logger& log) {
  auto driver = choose_driver(io, connections.size(), log);
  return std::make_unique<tcp_transport>(owner, std::move(connections), std::move(keepalives),
                                         std::move(driver));
}

}  // namespace convene::link
