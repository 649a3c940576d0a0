#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "link/transport.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

/// A rank's transports, as one.
class link_set {
 public:
  explicit link_set(mesh::protocol& protocol)
      : protocol_(protocol), by_peer_(static_cast<std::size_t>(protocol.size())) {}

  void add(std::unique_ptr<link::transport> added, std::span<const int> peers) {
    link::transport* transport = transports_.emplace_back(std::move(added)).get();
    for (const int peer : peers) {
      by_peer_[static_cast<std::size_t>(peer)] = transport;
      link::ring_pair* rings = transport->rings_to(peer);
      protocol_.set_link(peer, transport->max_payload(), rings);
      if (rings != nullptr) with_rings_ = transport;
    }
  }

  /// Closes every link. After it, the other functions do nothing.
  void clear() noexcept {
    for (int peer = 0; peer < protocol_.size(); ++peer) protocol_.set_link(peer, 0, nullptr);
    protocol_.take_ring_use();
    transports_.clear();
  }

  /// Call after anything that may have sent.
  bool write() {
    if (protocol_.take_ring_use()) with_rings_->announce();
    return protocol_.has_writers() && write_queued();
  }

  bool read() {
    return count([](link::transport& t) { return t.read(); }) > 0;
  }
  bool prepare_to_sleep() {
    return count(&link::transport::prepare_to_sleep) == transports_.size();
  }
  /// Whether closing the links now would lose nothing.
  bool drained() {
    return !would_lose([](int /*peer*/, std::size_t bytes) { return bytes > 0; });
  }
  /// Whether closing them would lose nothing that a success here relies on.
  bool has_delivered_data() {
    return !would_lose(
        [this](int peer, std::size_t bytes) { return protocol_.relies_on_last(peer, bytes); });
  }

  void write_last(const mesh::header& head) noexcept {
    for (const auto& t : transports_) t->write_last(std::bit_cast<link::frame_head>(head));
  }

  void check() {
    for (const auto& t : transports_) t->check();
  }

  void wake() {
    for (const auto& t : transports_) t->wake();
  }

 private:
  bool write_queued() {
    if (transports_.empty()) return false;
    for (const int peer : protocol_.new_writers())
      by_peer_[static_cast<std::size_t>(peer)]->want_write(peer);
    protocol_.new_writers().clear();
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

  /// Asks every transport, whatever the others say.
  template <class Question>
  std::size_t count(Question question) {
    std::size_t yes = 0;
    for (const auto& t : transports_) yes += std::invoke(question, *t) ? 1U : 0U;
    return yes;
  }

  mesh::protocol& protocol_;
  std::vector<std::unique_ptr<link::transport>> transports_;
  std::vector<link::transport*> by_peer_;
  link::transport* with_rings_ = nullptr;
};

}  // namespace convene::comm
