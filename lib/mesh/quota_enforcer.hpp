#pragma once

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Bounds what a rank keeps for a peer that is far ahead of it or far behind. Past the quota, it
/// breaks the contexts that hold most. What this rank keeps until the others open a context or a
/// stream is charged to its own `peer_state`.
class quota_enforcer {
 public:
  quota_enforcer(protocol& owner, peer_table& peers, std::size_t quota) noexcept
      : protocol_(owner), peers_(peers), quota_(quota) {}

  /// Whether it keeps a left context or a closed stream only because a peer has yet to open it.
  bool awaits_openings() const noexcept { return peers_[peers_.rank()].quota_used > 0; }

  // The rest is for the other parts.

  /// Call after a frame from `peer`. Returns false if only ending its link would free enough.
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

  /// A peer that reads nothing is owed a control frame for each operation that is cancelled
  /// meanwhile. If it is too far behind, this breaks the context, which stops them from piling up.
  void bound_controls(context& ctx, int peer);

 private:
  bool free_quota(int peer);

  protocol& protocol_;
  peer_table& peers_;
  const std::size_t quota_;
  std::size_t unfreed_ = 0;  // Our own `quota_used`, when `free_quota` last freed too little.
};

}  // namespace convene::mesh
