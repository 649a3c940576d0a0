#pragma once

#include <string>
#include <vector>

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
  bool awaits_openings() const noexcept { return peers_[peers_.rank()].quota_used.get() > 0; }

  /// Any thread may call it.
  std::size_t limit() const noexcept { return quota_; }

  /// Returns a message for each peer that has passed half of the limit since the previous call. A
  /// peer gets another only after a call has found it below a quarter.
  std::vector<std::string> take_warnings();

  // For the other parts only.

  /// Call after a frame from `peer`. Returns false if only ending the link would free enough quota.
  bool enforce(int peer) {
    return peers_[peer].quota_used.get() <= quota_ / 2 || enforce_past_half(peer);
  }
  void enforce_own();

  bool is_too_far_behind(int peer) const noexcept {
    return peers_[peer].out.controls_held() > quota_;
  }

  /// Breaks `ctx` if too many control frames are queued for `peer`. Each cancelled operation queues
  /// one, so they would pile up without bound for a peer that reads nothing.
  void bound_controls(context& ctx, int peer);

 private:
  bool enforce_past_half(int peer);
  bool free_quota(int peer);
  void warn(int peer);

  protocol& protocol_;
  peer_table& peers_;
  const std::size_t quota_;
  std::size_t unfreed_ = 0;  // This rank's `quota_used` when `free_quota` last freed too little.
  std::vector<int> warned_;
  std::vector<std::string> warnings_;
};

}  // namespace convene::mesh
