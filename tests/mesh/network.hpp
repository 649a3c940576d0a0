#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "mesh/protocol.hpp"
#include "mesh/wire.hpp"

namespace convene::test {

inline void require(bool holds, std::string_view promise) {
  if (!holds) throw std::logic_error(std::string(promise));
}

/// Each rank's `mesh::protocol`, with a simulated link between every two.
class network {
 public:
  network(dice& d, int size, mesh::limits most, bool only_rings = false) : dice_(d) {
    if (d.one_in(2)) most.slice = 1 + static_cast<int>(d.below(3));  // So that sweeps lag.
    protocols_.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank)
      protocols_.push_back(std::make_unique<mesh::protocol>(rank, size, most, pool_));
    wires_.resize(protocols_.size() * protocols_.size());
    for (int a = 0; a < size; ++a) {
      for (int b = 0; b <= a; ++b) connect(a, b, only_rings);
    }
  }

  mesh::protocol& protocol_of(int rank) { return *protocols_[static_cast<std::size_t>(rank)]; }

  /// Some of what the rank has written may never arrive, as when a host fails.
  void kill(int rank) { dead_.insert(rank); }

  /// As `kill`, for a rank that closes its links. It writes nothing more.
  void close_links(int rank) {
    kill(rank);
    closed_.emplace(rank, core::links_closed(protocol_of(rank).losses.cause_of_leaving()));
  }

  bool is_dead(int rank) const { return dead_.contains(rank); }

  /// What `from` writes no longer reaches `to`, until `heal`.
  void block(int from, int to) { blocked_.insert({from, to}); }
  void heal() { blocked_.clear(); }

  /// Each rank and peer for which the rank could time out on a link that is blocked either way.
  std::vector<std::pair<int, int>> stalls() const {
    std::vector<std::pair<int, int>> found;
    for (const auto& [a, b] : blocked_) {
      for (const auto& end : {std::pair(a, b), std::pair(b, a)}) {
        if (!is_dead(end.first) && !disconnected_.contains(end)) found.push_back(end);
      }
    }
    return found;
  }

  /// Ends the link at one end. The other finds it reset, once anything gets through.
  void drop_link(int rank, int peer, const core::disconnection& why) {
    if (disconnected_.insert({rank, peer}).second) protocol_of(rank).disconnected(peer, why);
  }

  bool is_linked(int a, int b) const {
    return !is_dead(a) && !is_dead(b) && !disconnected_.contains({a, b}) &&
           !disconnected_.contains({b, a});
  }

  // These return whether anything happened.

  bool write(int rank, int peer) { return wire_between(rank, peer)->write(dice_); }

  bool read(int rank, int peer) {
    mesh::protocol& reader = protocol_of(rank);
    if (reader.sweeps.is_behind() && (peer == rank || dice_.one_in(2))) {
      reader.sweeps.sweep();
      ++sweeps;
      return true;
    }
    if (reader.receives.has_remote_reads() && (peer == rank || dice_.one_in(2))) {
      reader.receives.read_remote();
      ++remote_reads;
      return true;
    }
    if (disconnected_.contains({rank, peer}) || blocked_.contains({peer, rank})) return false;
    const bool is_reset = disconnected_.contains({peer, rank});
    const bool has_ended = is_reset || is_dead(peer);
    const bool loses_data = has_ended && dice_.one_in(4);
    if (!loses_data && wire_between(peer, rank)->read(dice_, direct_reads)) return true;
    if (!has_ended) return false;
    drop_link(rank, peer,
              is_reset || protocol_of(peer).peers[rank].resets_on_close ? core::connection_reset
                                                                        : end_of(peer));
    return true;
  }

  bool serve_all_links(int rank) {
    bool progress = false;
    for (int peer = 0; peer < std::ssize(protocols_); ++peer) {
      progress |= write(rank, peer);
      progress |= read(rank, peer);
    }
    return progress;
  }

  /// One random step of a live rank: on one of its links, or now and then `advance(rank)`.
  template <class Advance>
  bool act(int rank, Advance advance) {
    if (is_dead(rank)) return false;
    if (dice_.one_in(5)) return advance(rank);
    const int peer = dice_.rank(static_cast<int>(protocols_.size()));
    return dice_.one_in(2) ? write(rank, peer) : read(rank, peer);
  }

  /// Gives every live rank every kind of step.
  template <class Advance>
  bool step_all(Advance advance) {
    bool progress = false;
    for (int rank = 0; rank < std::ssize(protocols_); ++rank) {
      if (is_dead(rank)) continue;
      progress |= serve_all_links(rank);
      progress |= advance(rank);
    }
    return progress;
  }

  /// Call once every rank has left every context, and nothing more can happen.
  void check_that_nothing_remains() {
    for (const auto& protocol : protocols_) {
      if (is_dead(protocol->rank())) continue;
      require(!protocol->peers.has_output(), "every frame goes out");
      require(protocol->held_entries() == 0, "contexts that all have left leave no state");
    }
  }

  long direct_reads = 0;
  long remote_reads = 0;
  long sweeps = 0;

 private:
  core::disconnection end_of(int rank) const {
    return closed_.contains(rank) ? closed_.at(rank) : core::process_ended;
  }

  std::unique_ptr<wire>& wire_between(int from, int to) {
    return wires_[static_cast<std::size_t>(from) * protocols_.size() +
                  static_cast<std::size_t>(to)];
  }

  wire& add_wire(int from, int to, bool is_ring) {
    wire_between(from, to) =
        std::make_unique<wire>(protocol_of(from), from, protocol_of(to), to, is_ring);
    return *wire_between(from, to);
  }

  void connect(int a, int b, bool only_rings) {
    const bool rings = a != b && (only_rings || dice_.one_in(3));
    wire& there = add_wire(a, b, rings);
    wire& back = a == b ? there : add_wire(b, a, rings);
    const std::size_t payload = std::size_t{32} << (2 * dice_.below(4));
    there.buffers_ahead = back.buffers_ahead = a != b && payload <= 128;
    protocol_of(a).peers.set_link(b, payload, there.pair_with(back, dice_));
    protocol_of(b).peers.set_link(a, payload, back.pair_with(there, dice_));
  }

  dice& dice_;
  core::pool pool_;
  std::vector<std::unique_ptr<mesh::protocol>> protocols_;
  std::vector<std::unique_ptr<wire>> wires_;
  std::set<int> dead_;
  std::map<int, core::disconnection> closed_;
  std::set<std::pair<int, int>> disconnected_;
  std::set<std::pair<int, int>> blocked_;
};

/// Has ranks `act(rank)` in a random order, each at its own pace so that some fall far behind,
/// until `step_all()` finds that nothing can happen. Calls `before(step)` once for each step, which
/// is an act that did something, and returns their number.
template <class Before, class Act, class StepAll>
std::size_t run_until_quiet(dice& d, int size, Before before, Act act, StepAll step_all) {
  std::vector<std::size_t> slowness;
  while (std::ssize(slowness) < size) slowness.push_back(1 + d.amount(12));
  std::size_t steps = 0;
  before(steps);
  for (int idle = 0;;) {
    const int rank = d.rank(size);
    if (!d.one_in(slowness[static_cast<std::size_t>(rank)])) continue;
    if (!(idle < 100 ? act(rank) : step_all())) {
      if (idle++ == 100) return steps;
      continue;
    }
    idle = 0;
    before(++steps);
  }
}

}  // namespace convene::test
