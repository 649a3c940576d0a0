#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/disconnection.hpp"
#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Records which links have ended and why, both this rank's own and those between two other peers.
/// It applies each such loss to the contexts that have the peer as a member, and counts that in
/// their `losses_applied`.
///
/// A rank that leaves after a death may close its links with its last frames unsent, and a slower
/// rank would then blame it. So it names the dead rank as it closes them.
class loss_tracker {
 public:
  loss_tracker(protocol& owner, int peers) : protocol_(owner), losses_(peers) {}

  // For the layers above.

  /// The peer whose death this rank names when it closes its links, or `core::no_peer`.
  int cause_of_leaving() const noexcept {
    return cause_of_leaving_ ? deaths_[*cause_of_leaving_] : core::no_peer;
  }

  /// The error for needing any other member of `ctx`, if there are some and all are absent.
  error absence_of_all(const context& ctx) const;

  // For the other parts only.

  /// The error for needing `peer`, which has left `ctx` or whose link has ended.
  error absence(const context& ctx, int peer) const;

  /// The same for `op`. A collective needs every member, so it gets its context's `first_loss`.
  error absence(const operation& op, int peer) const;

  /// The error for the first loss of a member by this rank or another member, or else empty.
  error first_loss(const context& ctx) const;

  /// Whether the peer is known to have ended, and is not just unreachable.
  bool is_gone(int peer) const noexcept { return losses_[peer].certainly_gone; }

  /// The peers whose links have ever stalled, or have ended while the peer may have been alive.
  const peer_set& suspects() const noexcept { return suspects_; }
  void suspect(int peer) noexcept { suspects_[static_cast<std::size_t>(peer)] = true; }

  /// How many losses there have been. `apply` applies those that `ctx` has not had yet.
  std::size_t count() const noexcept { return lost_peers_.size(); }
  void apply(context& ctx);

  /// Records a death that another rank may have seen. That is no loss here, and no proof for
  /// `is_gone`. Returns false, and does nothing, if the number is not another peer's.
  bool learn_of_death(std::int64_t peer);

  /// The member of `ctx` whose death was known first, or `core::no_peer`.
  int first_death_in(const context& ctx) const noexcept;

  void on_leaving(const context& ctx) noexcept;
  void on_disconnected(int peer, const core::disconnection& end);
  void on_out_of_memory(int peer) noexcept { losses_[peer].code = errc::limit_exceeded; }
  bool on(int reporter, frames::unreachable frame, std::string_view why);

 private:
  /// What another rank has said of its link to a peer.
  struct report {
    bool is_death = false;
    std::string why;  // Empty for a death.
  };

  struct loss {
    errc code = errc::peer_lost;
    bool certainly_gone = false;
    bool is_in_deaths = false;
    std::string why;
    std::map<int, report> reports;  // By reporter.
  };

  error loss_of(const context& ctx, int peer) const;
  std::optional<std::size_t> find_death_in(const context& ctx) const noexcept;
  void spread(int peer);

  protocol& protocol_;
  per_peer<loss> losses_;
  std::vector<int> lost_peers_;  // In the order of discovery here.
  std::vector<int> deaths_;      // Seen here or heard of, in the order of discovery.
  std::optional<std::size_t> cause_of_leaving_;  // An index into `deaths_`.
  peer_set suspects_;
};

}  // namespace convene::mesh
