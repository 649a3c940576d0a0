// The mesh's part in an operation whose data goes through a backend. Its requests are *agreement
// requests*: their RTSs match as usual but get no CTS. They stay until the operation ends, so that
// agreement frames can find them by id, whatever becomes of the context.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {

void protocol::post_rts(operation& op, request& req, int rank, std::size_t size) {
  req.rank = rank;
  if (op.ctx == nullptr) return;
  const int peer = op.ctx->ranks->peer_of(rank);
  if (is_absent(*op.ctx, peer)) {
    track(op, req, peer, size, request::phase::posted);
    return fail_for_absent(op, peer);
  }
  track(op, req, peer, size, request::phase::queued);
  make_rts(op, req, of(peer));
  if (write_now(of(peer), req.head, req.payload)) return frame_sent(req);
  of(peer).out.push(req);
  want_write(peer);
}

void protocol::send_agreement(const request& req, frame_type type, std::uint64_t timestamp) {
  if (req.state == request::phase::posted) return;
  send_control(req.peer, {.type = type,
                          .detail = static_cast<std::uint8_t>(req.state == request::phase::matched),
                          .sequence = timestamp,
                          .number = req.head.number});
}

bool protocol::on_agreement(int peer, const header& head) {
  const auto& requests = head.detail != 0 ? of(peer).sending : of(peer).receiving;
  const auto found = requests.find(head.number);
  if (found == requests.end()) return true;  // The request has ended meanwhile.
  request& req = *found->second;
  const bool is_timestamp = head.type == frame_type::timestamp;
  const bool is_done = head.type == frame_type::done;
  if (!req.owner->is_offloaded() || is_done != (req.timestamp != 0) ||
      is_timestamp != (head.sequence != 0))
    return false;
  req.peer_ready = true;
  req.peer_done = is_done;
  if (is_timestamp) req.timestamp = head.sequence;
  make_runnable(*req.owner);
  return true;
}

/// The ranks that are furthest behind, since the others are waiting for them too.
std::vector<int> protocol::awaited_in_agreement(const operation& op) {
  std::vector<int> not_ready;
  std::vector<int> not_proposed;
  for (const request& req : op.requests) {
    if (req.timestamp != 0 || req.state == request::phase::rts_sent) continue;
    (req.peer_ready ? not_proposed : not_ready).push_back(req.rank);
  }
  return not_ready.empty() ? not_proposed : not_ready;
}

void protocol::commit(operation& op) {
  context& ctx = *op.ctx;
  finish(op);
  op.ctx = &ctx;
  op.offload = operation::offload_state::committed;
  ctx.root().committed.push_back(op);
}

void protocol::finish_offloaded(operation& op) {
  while (!op.requests.empty()) cancel_request(op.requests.front(), {}, false);
  finish(op);
}

/// Some ranks may start the operation and others not, so none may start another in its group.
void protocol::abort_committed(context& ctx, const error& cause) {
  context& root = ctx.root();
  if (root.aborted || cause == errc::peer_lost) return abort_tree(root, cause);
  abort_tree(root,
             error(errc::aborted,
                   fmt::format("an operation ended early in the backend: {}", cause.message()),
                   {cause.ranks().begin(), cause.ranks().end()}));
}

void protocol::fail_committed(context& root, int lost_peer) {
  for (auto it = root.committed.begin(); it != root.committed.end();) {
    operation& op = *it++;
    if (op.ctx->of(lost_peer).left ||
        std::ranges::find(op.requests, lost_peer, &request::peer) == op.requests.end()) {
      continue;
    }
    // Without the only other rank's timestamp, no survivor can have started it.
    if (op.point_to_point() && op.own.timestamp == 0)
      op.offload = operation::offload_state::rolled_back;
    fail_operation(op, absence(*op.ctx, lost_peer), false);
    if (root.aborted) return;  // The abort has failed all the others.
  }
}

}  // namespace convene::mesh
