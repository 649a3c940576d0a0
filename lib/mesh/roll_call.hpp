#pragma once

#include <bitset>
#include <cstddef>
#include <vector>

namespace convene::mesh {

inline constexpr std::size_t max_peers = 1024;
using peer_set = std::bitset<max_peers>;

/// One peer's part in agreeing on who has survived, however many die meanwhile.
///
/// In each round every peer tells all the others whom it believes present, waits for a vote from
/// each of those or for its absence, and keeps the intersection. A round in which all vote alike
/// decides. Whoever has decided says so in one last vote, which the others adopt and pass on in
/// turn, so no decision depends on one peer living long enough to tell everybody.
///
/// It relies on absence being real, and reported only after the votes that the peer sent.
class roll_call {
 public:
  struct vote {
    peer_set members;
    bool decided = false;
  };

  roll_call(int self, int mesh_size)
      : self_(static_cast<std::size_t>(self)), voters_(static_cast<std::size_t>(mesh_size)) {
    own_.members.set();
  }

  /// Then send `own()`.
  void begin(const peer_set& present) noexcept { own_.members = present; }

  /// Also before `begin`. Returns false if an honest peer could not have sent it.
  bool hear(int peer, const vote& v);

  /// Ends the round if it can, and returns whether it did. If so, send `own()`.
  bool advance(const peer_set& absent);

  const vote& own() const noexcept { return own_; }
  bool counts(int peer) const noexcept { return own_.members[index(peer)]; }

  /// Whether a vote is out on which another peer may have decided.
  bool committed() const noexcept { return rounds_ > 0; }

  bool has_decided(int peer) const noexcept { return voters_[index(peer)].decided; }

  /// Whether the round needs a vote from `peer`.
  bool awaits(int peer) const noexcept {
    return index(peer) != self_ && counts(peer) && voters_[index(peer)].votes.empty();
  }

  /// A peer that has counted this one out, because the link between two of them failed; or -1.
  int excluded_by() const noexcept { return excluded_by_; }

 private:
  struct voter {
    std::vector<vote> votes;  // For this round and the next.
    bool decided = false;
  };

  static std::size_t index(int peer) noexcept { return static_cast<std::size_t>(peer); }

  std::size_t self_;
  std::vector<voter> voters_;
  vote own_;
  int rounds_ = 0;
  int excluded_by_ = -1;
};

}  // namespace convene::mesh
