#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/disconnection.hpp"
#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Records which links have ended and why, both this rank's own and those between two other peers.
/// It applies each such loss to the contexts that have the peer as a member, and counts that in
/// their `losses_applied`. All its functions are for the other parts.
class loss_tracker {
 public:
  loss_tracker(protocol& owner, int peers) : protocol_(owner), losses_(peers) {}

  /// The error for needing `peer`, which has left `ctx` or whose link has ended.
  error absence(const context& ctx, int peer) const;

  /// The error for the loss of `peer` by this rank or another member of `ctx`, or else empty.
  error loss_of(const context& ctx, int peer) const;

  /// Whether the peer is known to have ended, and is not just unreachable.
  bool is_gone(int peer) const noexcept { return losses_[peer].certainly_gone; }

  /// The peers whose links have ever stalled, or have ended while the peer may have been alive.
  const peer_set& suspects() const noexcept { return suspects_; }
  void suspect(int peer) noexcept { suspects_[static_cast<std::size_t>(peer)] = true; }

  /// How many losses there have been. `apply` applies those that `ctx` has not had yet.
  std::size_t count() const noexcept { return lost_peers_.size(); }
  void apply(context& ctx);

  void on_disconnected(int peer, const core::disconnection& end);
  void on_out_of_memory(int peer) noexcept { losses_[peer].code = errc::limit_exceeded; }
  bool on(int reporter, frames::unreachable frame, std::string_view why);

 private:
  struct loss {
    errc code = errc::peer_lost;
    bool certainly_gone = false;
    std::string why;
    std::map<int, std::string> reports;  // By reporter: why it cannot reach the peer.
  };

  void spread(int peer);

  protocol& protocol_;
  per_peer<loss> losses_;
  std::vector<int> lost_peers_;  // In the order of discovery here.
  peer_set suspects_;
};

}  // namespace convene::mesh
