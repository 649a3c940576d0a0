#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace convene::mesh {

inline constexpr std::size_t max_peers = 1024;
using peer_set = std::bitset<max_peers>;

/// What one member of a group knows at first hand about the others.
struct link_state {
  peer_set linked;    ///< Itself, and the members to which it still has a link.
  peer_set gone;      ///< Members that have left or are excluded, or whose process it has seen end.
  peer_set suspects;  ///< Any peers of the mesh whose link to it has ever stalled or failed.
};

/// What a member sends to the others in one round of a `shrink` or an `agree`.
struct vote {
  link_state links;
  peer_set proposal;  ///< The proposed survivors, or the final ones if `decided`.
  peer_set accepted;  ///< The set that the sender last accepted, in round `accepted_in`.
  /// Unique ids for the new group, whose ranks may never receive each other's `open`: the one that
  /// the sender offers, and the one that goes with the set that it has accepted or decided.
  std::uint64_t own_id = 0;
  std::uint64_t accepted_id = 0;
  std::uint32_t accepted_in = 0;  ///< The round of the last acceptance; 0 if there was none.
  /// The sender's argument to `agree`, and the answer that goes with the set that it has accepted
  /// or decided.
  bool own_flag = false;
  bool accepted_flag = false;
  bool has_quorum = false;  ///< Whether the latest undecided proposal has a quorum.
  bool decided = false;
};

std::string encode(const vote& v, int mesh_size);

/// Returns nothing if `bytes` are malformed.
std::optional<vote> parse_vote(std::string_view bytes, int mesh_size);

}  // namespace convene::mesh
