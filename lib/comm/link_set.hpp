#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/clock.hpp"
#include "link/arena.hpp"
#include "link/transport.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

/// Owns a rank's transports, and reads, writes and checks them together, under the engine's lock.
class link_set {
 public:
  explicit link_set(mesh::protocol& protocol)
      : protocol_(protocol),
        by_peer_(static_cast<std::size_t>(protocol.size())),
        names_(by_peer_.size()) {}

  void add(std::unique_ptr<link::transport> added, std::span<const int> peers) {
    link::transport* transport = transports_.emplace_back(std::move(added)).get();
    for (const int peer : peers) {
      by_peer_[static_cast<std::size_t>(peer)] = transport;
      names_[static_cast<std::size_t>(peer)] = transport->name(peer);
      link::ring_pair* rings = transport->rings_to(peer);
      protocol_.peers.set_link(peer, transport->max_payload(), rings);
      if (rings != nullptr) with_rings_ = transport;
    }
  }

  /// From any thread, once all links have been added: returns the name of the link to `peer`.
  std::string_view name(int peer) const noexcept { return names_[static_cast<std::size_t>(peer)]; }

  /// Closes every link. After it, the other functions do nothing.
  void clear() noexcept {
    for (int peer = 0; peer < protocol_.size(); ++peer) protocol_.peers.set_link(peer, 0, nullptr);
    protocol_.peers.take_ring_use();
    if (const int dead_peer = protocol_.losses.cause_of_leaving(); dead_peer != core::no_peer) {
      for (const auto& t : transports_) t->report_on_close(dead_peer);
    }
    transports_.clear();
  }

  /// Wakes the peers that sleep, for the frames that have gone straight into their rings.
  void announce() noexcept {
    if (protocol_.peers.take_ring_use()) with_rings_->announce();
  }

  /// Writes as much as the links accept now. Returns whether anything was written.
  bool write() {
    announce();
    return protocol_.peers.has_writers() && write_queued();
  }

  bool read() {
    return count([](link::transport& t) { return t.read(); }) > 0;
  }

  /// Reads what has arrived, for an operation that cannot wait for the next poll. One `read` may
  /// give only one frame, so it repeats, for a bounded time.
  void drain() {
    const core::time_point until = core::clock::now() + std::chrono::microseconds(100);
    for (int reads = 0; read() && (++reads < 16 || core::clock::now() < until);) continue;
  }

  bool prepare_to_sleep() {
    return count(&link::transport::prepare_to_sleep) == transports_.size();
  }
  /// Whether closing the links now would lose nothing.
  bool drained() {
    return !would_lose([](int /*peer*/, std::size_t bytes) { return bytes > 0; });
  }
  /// Whether closing the links now would lose nothing that a successful operation relies on.
  bool has_delivered_data() {
    return !would_lose([this](int peer, std::size_t bytes) {
      const mesh::peer_state& p = protocol_.peers[peer];
      return !p.disconnected && p.out.relies_on_last(bytes);
    });
  }

  void write_last(const mesh::header& head) noexcept {
    for (const auto& t : transports_) t->write_last(std::bit_cast<link::frame_head>(head));
  }

  /// Checks for lost peers if a check is due, and returns whether it was. One is due every
  /// millisecond, but ever less often while the engine is `draining` to a slow peer.
  bool check_if_due(core::time_point now, bool draining) {
    using std::chrono::milliseconds;
    if (now < next_check_) return false;
    check_interval_ = draining ? std::min(2 * check_interval_, milliseconds(32)) : milliseconds(1);
    next_check_ = now + check_interval_;
    for (const auto& t : transports_) t->check();
    return true;
  }
  core::time_point next_check() const noexcept { return next_check_; }
  void check_soon() noexcept { next_check_ = {}; }

  /// Whether the protocol has held notices back for long enough. Releasing them costs a frame for
  /// each peer, so the time grows with the number of peers.
  bool are_notices_due(core::time_point now) noexcept {
    if (!protocol_.peers.holds_notices()) return false;
    const std::chrono::milliseconds hold(std::min(2 * protocol_.size(), 250));
    notices_due_ = std::min(notices_due_, now + hold);
    return now >= notices_due_;
  }
  core::time_point notices_due() const noexcept { return notices_due_; }
  void release_notices() {
    protocol_.peers.release_notices();
    notices_due_ = core::never;
  }

  void wake() {
    for (const auto& t : transports_) t->wake();
    check_soon();  // A peer's death may be what ended the sleep.
  }

  /// Empty unless the rank shares memory with a peer. The links and the allocated tensors own it.
  std::weak_ptr<link::arena> arena;

 private:
  bool write_queued() {
    if (transports_.empty()) return false;
    for (const int peer : protocol_.peers.new_writers())
      by_peer_[static_cast<std::size_t>(peer)]->want_write(peer);
    protocol_.peers.new_writers().clear();
    // A reset matters only if a frame may not arrive, and such a frame has to come this way.
    for (const int peer : protocol_.peers.new_resets())
      by_peer_[static_cast<std::size_t>(peer)]->reset_on_close(peer);
    protocol_.peers.new_resets().clear();
    return count([](link::transport& t) { return t.has_writers() && t.write(); }) > 0;
  }

  template <class Matters>
  bool would_lose(Matters matters) {
    for (int peer = 0; peer < protocol_.size() && !transports_.empty(); ++peer) {
      link::transport* t = by_peer_[static_cast<std::size_t>(peer)];
      if (t != nullptr && matters(peer, t->undelivered(peer))) return true;
    }
    return false;
  }

  /// Calls `question` on every transport, with no short circuit, and counts the true results.
  template <class Question>
  std::size_t count(Question question) {
    std::size_t yes = 0;
    for (const auto& t : transports_) yes += std::invoke(question, *t) ? 1U : 0U;
    return yes;
  }

  mesh::protocol& protocol_;
  std::vector<std::unique_ptr<link::transport>> transports_;
  std::vector<link::transport*> by_peer_;
  std::vector<std::string_view> names_;
  link::transport* with_rings_ = nullptr;
  std::chrono::milliseconds check_interval_{1};
  core::time_point next_check_;
  core::time_point notices_due_ = core::never;
};

}  // namespace convene::comm
