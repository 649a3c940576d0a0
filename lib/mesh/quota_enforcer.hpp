#pragma once

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Bounds what this rank keeps for a peer that is far ahead of it or far behind, by breaking the
/// contexts that hold most. What it keeps until the others open a context or a stream is charged to
/// its own `peer_state`. This class writes no field of a context itself.
class quota_enforcer {
 public:
  quota_enforcer(protocol& owner, peer_table& peers, std::size_t quota) noexcept
      : protocol_(owner), peers_(peers), quota_(quota) {}

  // For the layers above.

  /// Whether a left context or a closed stream is kept only because a peer has yet to open it.
  bool awaits_openings() const noexcept { return peers_[peers_.rank()].quota_used > 0; }

  // For the other parts only.

  /// Call after a frame from `peer`. Returns false if only ending the link would free enough quota.
  bool enforce(int peer) {
    if (peers_[peer].quota_used <= quota_) return true;
    if (peer != peers_.rank()) return free_quota(peer);
    enforce_own();
    return true;
  }
  void enforce_own();

  bool is_too_far_behind(int peer) const noexcept {
    return peers_[peer].out.controls_held() > quota_;
  }

  /// Breaks `ctx` if too many control frames are queued for `peer`. Each cancelled operation queues
  /// one, so they would pile up without bound for a peer that reads nothing.
  void bound_controls(context& ctx, int peer);

 private:
  bool free_quota(int peer);

  protocol& protocol_;
  peer_table& peers_;
  const std::size_t quota_;
  std::size_t unfreed_ = 0;  // This rank's `quota_used` when `free_quota` last freed too little.
};

}  // namespace convene::mesh
