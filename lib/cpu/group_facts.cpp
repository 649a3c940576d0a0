#include "cpu/group_facts.hpp"

#include <algorithm>
#include <map>

namespace convene::cpu {

group_facts facts_of(const mesh::group& ranks, std::span<const int> hosts,
                     algorithm_kind preference) {
  group_facts facts{.size = ranks.size(), .preference = preference};
  if (hosts.empty()) return facts;
  const auto host_of = [&](int rank) {
    return hosts[static_cast<std::size_t>(ranks.peer_of(rank))];
  };
  std::map<int, std::vector<int>> by_host;
  for (int rank = 0; rank < ranks.size(); ++rank) by_host[host_of(rank)].push_back(rank);
  if (by_host.size() == 1) return facts;

  host_map map{.hosts = static_cast<int>(by_host.size()),
               .fewest = ranks.size(),
               .neighbours = by_host[host_of(ranks.rank())],
               .counterparts = {}};
  const auto place = std::ranges::find(map.neighbours, ranks.rank()) - map.neighbours.begin();
  for (const auto& [host, members] : by_host) {
    map.fewest = std::min(map.fewest, static_cast<int>(members.size()));
    map.most = std::max(map.most, static_cast<int>(members.size()));
    if (place < std::ssize(members)) map.counterparts.push_back(members.begin()[place]);
  }
  if (place >= map.fewest) map.counterparts.clear();
  facts.spread = std::make_shared<const host_map>(std::move(map));
  return facts;
}

}  // namespace convene::cpu
