#pragma once

#include <string_view>

namespace convene::core {

/// Stands for a peer's number where there is no such peer.
inline constexpr int no_peer = -1;

/// Why a link has ended.
struct disconnection {
  std::string_view why;
  /// True only if the peer will never again talk to any rank, and kept this link until it stopped.
  /// Otherwise it may be alive and still working with others, so a shrink's quorum must count it.
  bool peer_is_gone = false;
  /// A third rank, after whose death the peer says that it has closed its links. It is unchecked.
  int dead_peer = no_peer;
};

inline constexpr disconnection process_ended{"its process ended", true};
inline constexpr disconnection host_silent{"its host stopped answering"};
inline constexpr disconnection connection_reset{"the connection was reset"};
inline constexpr disconnection ended_after_eviction{"it has evicted this rank"};
inline constexpr disconnection malformed_frame{"it sent a malformed frame"};
inline constexpr disconnection record_altered{"a TLS record was altered on its way"};

constexpr disconnection links_closed(int dead_peer = no_peer) noexcept {
  return {"it has closed its links", true, dead_peer};
}

}  // namespace convene::core
