#pragma once

#include <memory>
#include <span>
#include <vector>

#include <convene/settings.hpp>

#include "mesh/group.hpp"

namespace convene::cpu {

/// How a group is spread over several hosts, as one rank sees it.
struct host_map {
  int hosts = 0;
  int fewest = 0;               ///< The least number of ranks on any host.
  int most = 0;                 ///< The greatest number of ranks on any host.
  std::vector<int> neighbours;  ///< The ranks on this host, this one included, in order.

  /// From each host, the rank with the same index there as this rank has in `neighbours`. Empty if
  /// some host has too few ranks.
  std::vector<int> counterparts;
};

/// What the choice of an algorithm depends on. All that `choose` reads is equal on all ranks.
struct group_facts {
  bool one_host() const noexcept { return spread == nullptr; }

  int size = 1;
  algorithm_kind preference = algorithm_kind::automatic;
  std::shared_ptr<const host_map> spread = nullptr;
};

/// `hosts` has a number for each peer, equal for peers that share memory. It is empty if all do.
group_facts facts_of(const mesh::group& ranks, std::span<const int> hosts,
                     algorithm_kind preference);

}  // namespace convene::cpu
