#include "comm/split_op.hpp"

#include <algorithm>

namespace convene::comm {

split_op::split_op(op_start&& start, const data_path& path)
    : collective_op(std::move(start), path),
      own_row_{call.args.color, call.args.key},
      rows_(static_cast<std::size_t>(comm.ranks->size())),
      gathering_(detail::op_kind::all_gather, {&own_row_, dtype::uint8, shape(sizeof(row))},
                 {rows_.data(), dtype::uint8, shape(rows_.size() * sizeof(row))}, 0, {}) {}

/// Opens the new group's context first, so that the other ranks are notified however the call ends.
void split_op::start(const mesh::signature& signature) {
  formed_ = &protocol.contexts.open(*comm.ctx,
                                    {mesh::context_kind::split, comm.ctx->collectives.started()});
  collective_op::start(signature);
}

void split_op::on_end() {
  collective_op::on_end();
  std::vector<int> peers = failure ? std::vector<int>() : members();
  if (peers.empty()) return protocol.contexts.leave(*formed_);
  protocol.contexts.narrow(*formed_, std::move(peers));
  result_of<communicator>(call) = engine.comms.open_group(*formed_, comm.epoch);
}

std::vector<int> split_op::members() const {
  std::vector<std::pair<int, int>> order;
  for (int other = 0; own_row_.color >= 0 && other < comm.ranks->size(); ++other) {
    const row& r = rows_[static_cast<std::size_t>(other)];
    if (r.color == own_row_.color) order.emplace_back(r.key, other);
  }
  std::ranges::sort(order);
  std::vector<int> peers;
  peers.reserve(order.size());
  for (const auto& [key, other] : order) peers.push_back(comm.ranks->peer_of(other));
  return peers;
}

}  // namespace convene::comm
