#include <algorithm>

#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

int count_senders(const one_step_collective& c, const group& ranks) noexcept {
  if (c.sender == one_step_collective::all)
    return c.flows(ranks.rank(), ranks.rank()) ? ranks.size() - 1 : 0;
  return c.sender != ranks.rank() && c.flows(c.sender, ranks.rank()) ? 1 : 0;
}

}  // namespace

bool send_one_step(peer_table& peers, const context& ctx, std::uint64_t sequence,
                   const one_step_collective& c) noexcept {
  if (ctx.health.failure() || ctx.health.member_left()) return false;
  const group& ranks = *ctx.ranks;
  for (const int peer : ranks.peers()) {
    const peer_state& p = peers[peer];
    if (peer != peers.rank() && (!p.can_write_now(c.size) || !p.credit.covers(c.size)))
      return false;
  }
  const int own = ranks.rank();
  const std::byte* data = c.data;
  for (int rank = 0; rank < ranks.size(); ++rank, data += c.stride) {
    const int peer = ranks.peer_of(rank);
    const bool sends = c.flows(own, rank);
    if (rank == own || (!sends && peer != ranks.next())) continue;
    const std::size_t length = sends ? c.size : 0;
    peers[peer].rings->out.emplace({data, length}, [&](void* place) {
      new (place) header(sends ? frame_type::eager : frame_type::check,
                         {.context_id = ctx.id, .sequence = sequence, .sig = c.sig}, length);
    });
    if (sends) peers[peer].credit.spend(length);
    peers.totals.count_sent(length);
  }
  peers.note_ring_use();
  return true;
}

bool one_step_tracker::start(operation& op, one_step_receive& receive) {
  if (!op.sent_ahead && !send_one_step(protocol_.peers, *op.ctx, op.sequence, receive.collective))
    return false;
  op.sent_ahead = op.check_sent = true;
  op.one_step = &receive;
  ++posted_;
  receive.state = one_step_receive::phase::posted;
  receive.missing = count_senders(receive.collective, *op.ctx->ranks) -
                    static_cast<int>(op.messages.unexpected.size());
  if (receive.missing <= 0) complete(op, nullptr);
  return true;
}

void one_step_tracker::on(operation& op, const incoming& frame) {
  if (--op.one_step->missing == 0) return complete(op, &frame);
  protocol_.unexpected.add(op.messages.unexpected, frame);
}

std::vector<int> one_step_tracker::awaited(const operation& op) {
  const group& ranks = *op.ctx->ranks;
  std::vector<int> peers;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank != ranks.rank() && op.one_step->collective.flows(rank, ranks.rank()))
      peers.push_back(ranks.peer_of(rank));
  }
  for (const unexpected_frame& waiting : op.messages.unexpected) std::erase(peers, waiting.peer);
  return peers;
}

/// Called when there are enough messages: those in the unexpected queue, and `last` if it is set.
void one_step_tracker::complete(operation& op, const incoming* last) {
  one_step_receive& receive = *op.one_step;
  const auto payloads = std::span(payloads_).first(static_cast<std::size_t>(op.ctx->ranks->size()));
  bool expected = last == nullptr || collect(op, last->peer, last->head, last->payload);
  for (unexpected_frame& waiting : op.messages.unexpected)
    expected = expected && collect(op, waiting.peer, waiting.head, waiting.payload());
  detach(op);
  protocol_.operations.make_runnable(op);
  if (expected) receive.consume(payloads);
  std::ranges::fill(payloads, nullptr);
  if (!expected) {
    if (last != nullptr) protocol_.unexpected.add(op.messages.unexpected, *last);
    return;
  }
  receive.state = one_step_receive::phase::done;
  const auto senders = static_cast<std::size_t>(count_senders(receive.collective, *op.ctx->ranks));
  protocol_.peers.totals.bytes_received.add(senders * receive.collective.size);
  if (last != nullptr) protocol_.peers.return_credit(last->peer, last->head);
  protocol_.unexpected.discard_all(op.messages.unexpected);
}

/// Lists a message's payload. Returns false unless it is whole, due, and its sender's first.
bool one_step_tracker::collect(const operation& op, int peer, const header& head,
                               const std::byte* payload) noexcept {
  const one_step_collective& c = op.one_step->collective;
  const group& ranks = *op.ctx->ranks;
  const int rank = ranks.rank_of(peer);
  return head.type == frame_type::eager && head.length == c.size && rank >= 0 &&
         c.flows(rank, ranks.rank()) &&
         std::exchange(payloads_[static_cast<std::size_t>(rank)], payload) == nullptr;
}

}  // namespace convene::mesh
