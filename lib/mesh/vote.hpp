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
  peer_set linked;    ///< Those that it still has a link to, and itself.
  peer_set gone;      ///< Those that have left, or whose process it has seen end.
  peer_set suspects;  ///< Any peers of the mesh whose link to it has ever stalled or failed.
};

/// What a member sends to the others in one round of a shrink.
struct vote {
  link_state links;
  peer_set proposal;  ///< Who should go on; or who does, if it is `decided`.
  peer_set accepted;
  /// Ids that no other group has, for ranks that may never receive each other's `open`: the
  /// sender's own, and the one that goes with the set that it has accepted or decided.
  std::uint64_t own_id = 0;
  std::uint64_t accepted_id = 0;
  std::uint32_t accepted_in = 0;  ///< The round in which it last accepted a set; 0 if in none.
  bool has_quorum = false;        ///< Whether the latest undecided proposal has a quorum.
  bool decided = false;
};

std::string encode(const vote& v, int mesh_size);

/// Empty if `bytes` are malformed.
std::optional<vote> parse_vote(std::string_view bytes, int mesh_size);

}  // namespace convene::mesh
