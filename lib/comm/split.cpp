#include "comm/split.hpp"

#include <algorithm>

namespace convene::comm {

split_table::split_table(const mesh::group& parent, int color, int key)
    : own_{color, key},
      rows_(static_cast<std::size_t>(parent.size())),
      gathering_(detail::op_kind::all_gather, {&own_, dtype::uint8, shape(sizeof own_)},
                 {rows_.data(), dtype::uint8, shape(rows_.size() * sizeof own_)}, 0, {}) {}

std::vector<int> split_table::members(const mesh::group& parent) const {
  std::vector<std::pair<int, int>> order;
  for (int rank = 0; own_.color >= 0 && rank < parent.size(); ++rank) {
    const row& r = rows_[static_cast<std::size_t>(rank)];
    if (r.color == own_.color) order.emplace_back(r.key, rank);
  }
  std::ranges::sort(order);
  std::vector<int> peers;
  peers.reserve(order.size());
  for (const auto& [key, rank] : order) peers.push_back(parent.peer_of(rank));
  return peers;
}

}  // namespace convene::comm
