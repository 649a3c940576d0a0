#include <algorithm>
#include <bit>

#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

/// The stride is odd, so that the subtrees of a binomial tree get their share of the witnesses.
bool is_witness(const group& ranks) noexcept {
  const auto size = static_cast<unsigned>(ranks.size());
  const unsigned stride = size / static_cast<unsigned>(std::bit_width(size)) | 1U;
  return static_cast<unsigned>(ranks.rank()) % stride == 0;
}

constexpr std::size_t byte_of(int peer) noexcept { return static_cast<std::size_t>(peer) / 8; }
constexpr int bit_of(int peer) noexcept { return 1 << (peer % 8); }

std::string list_started(const operation& op) {
  std::string bits(byte_of(op.ctx->members.size() - 1) + 1, '\0');
  for (const int peer : op.ctx->ranks->peers()) {
    char& byte = bits[byte_of(peer)];
    if (op.ctx->of(peer).started > op.sequence) byte = static_cast<char>(byte | bit_of(peer));
  }
  return bits;
}

}  // namespace

void status_queries::query(operation& op, int round) {
  if (op.ctx == nullptr || !op.collective() || op.survey.is_made) return;
  if (round == rounds_for(op.ctx->ranks->size()) || is_witness(*op.ctx->ranks)) return survey(op);
  if (round == 2 && op.survey.asked_by != core::no_peer) ask(op, op.survey.asked_by);
}

void status_queries::survey(operation& op) {
  op.survey.is_made = true;
  for (const int peer : op.ctx->ranks->peers()) {
    if (peer != protocol_.rank() && op.ctx->of(peer).started <= op.sequence) ask(op, peer);
  }
}

void status_queries::ask(const operation& op, int peer) {
  // Queries would only pile up behind frames that a peer is not reading.
  if (const peer_state& p = protocol_.peers[peer]; p.writing && !p.out.empty()) return;
  protocol_.peers.send_control(peer,
                               {frame_type::status_query, {op.ctx->id, op.sequence, 0, op.sig}});
}

void status_queries::answer(const context& ctx, int peer, operation* op) {
  // A peer that asks without ever reading must not fill the send queue.
  if (!ctx.opened() || protocol_.quotas.is_too_far_behind(peer)) return;
  frames::status status{ctx.id, ctx.collectives.started()};
  if (op != nullptr && op->survey.asked_by == core::no_peer) op->survey.asked_by = peer;
  if (op == nullptr || !op->survey.is_made || rounds_for(ctx.ranks->size()) == 1)
    return protocol_.peers.send_control(peer, status);
  status.sequence = op->sequence;
  protocol_.peers.send_control(peer, status, list_started(*op));
}

bool status_queries::on(context& ctx, int peer, frames::status frame,
                        std::string_view payload) noexcept {
  ctx.of(peer).started = std::max(ctx.of(peer).started, frame.started);
  for (int other = 0; other < ctx.members.size() && byte_of(other) < payload.size(); ++other) {
    // A `leave` has given the exact number.
    if (context::member& m = ctx.of(other);
        !m.left && (payload[byte_of(other)] & bit_of(other)) != 0)
      m.started = std::max(m.started, frame.sequence + 1);
  }
  return true;
}

}  // namespace convene::mesh
