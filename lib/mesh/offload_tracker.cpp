#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {

void offload_tracker::post_send(operation& op, agreement_request& req, int rank, std::size_t size) {
  protocol_.sends.send_rts(op, req, rank, size);
}

void offload_tracker::post_receive(operation& op, agreement_request& req, int rank,
                                   std::size_t size) {
  protocol_.matching.receive_into(op, req, rank, {nullptr, size});
}

void offload_tracker::send(const agreement_request& req, frames::agreement::step reached,
                           std::uint64_t timestamp) {
  // A request that is still `posted` has no RTS, so no frame could name it.
  if (req.state == request::phase::posted) return;
  protocol_.peers.send_control(req.peer, frames::agreement{reached, timestamp, req.rts_id,
                                                           req.state == request::phase::matched});
}

bool offload_tracker::on(int peer, frames::agreement frame) {
  using step = frames::agreement::step;
  request* const found = frame.is_recipients_rts ? protocol_.sends.find(peer, frame.rts_id)
                                                 : protocol_.receives.find(peer, frame.rts_id);
  if (found == nullptr) return true;
  if (!found->owner->is_offloaded() || frame.reached > step::done) return false;
  auto& req = static_cast<agreement_request&>(*found);
  const bool proposes = frame.reached == step::proposal;
  const bool is_done = frame.reached == step::done;
  // `done` must follow the proposal, and no other step may. Only a proposal has a timestamp.
  if (is_done != (req.timestamp != 0) || proposes != (frame.timestamp != 0)) return false;
  req.peer_ready = true;
  req.peer_done = is_done;
  if (proposes) req.timestamp = frame.timestamp;
  protocol_.operations.make_runnable(*req.owner);
  return true;
}

std::vector<int> offload_tracker::awaited(const operation& op) {
  std::vector<int> not_ready;
  std::vector<int> not_proposed;
  for (const request& req : op.requests) {
    if (as_agreement(req).timestamp != 0 || req.state == request::phase::rts_sent) continue;
    (as_agreement(req).peer_ready ? not_proposed : not_ready).push_back(req.rank);
  }
  return not_ready.empty() ? not_proposed : not_ready;
}

void offload_tracker::commit(operation& op) {
  context& ctx = *op.ctx;
  protocol_.operations.finish(op);
  op.ctx = &ctx;
  op.offload = operation::offload_state::committed;
  ctx.root().committed.push_back(op);
}

void offload_tracker::finish(operation& op) {
  while (!op.requests.empty()) protocol_.operations.cancel(op.requests.front(), {}, false);
  protocol_.operations.finish(op);
}

void offload_tracker::fail_alone(operation& op, const error& cause) {
  finish(op);
  op.offload = operation::offload_state::independent;
  op.failure = cause;
}

void offload_tracker::abort_group(context& ctx, const error& cause) {
  context& root = ctx.root();
  if (root.health.aborted()) return;
  if (cause == errc::peer_lost) return protocol_.failures.abort_tree(root, cause);
  protocol_.failures.abort_tree(
      root, error(errc::aborted,
                  fmt::format("an operation ended early in the backend: {}", cause.message()),
                  {cause.ranks().begin(), cause.ranks().end()}));
}

void offload_tracker::fail_committed(context& root, int lost_peer) {
  for (auto it = root.committed.begin(); it != root.committed.end();) {
    operation& op = *it++;
    if (op.ctx->of(lost_peer).left ||
        std::ranges::find(op.requests, lost_peer, &request::peer) == op.requests.end()) {
      continue;
    }
    // The only other rank never proposed a timestamp, so no survivor can have started it.
    if (op.point_to_point() && !peer_has_proposed(op))
      op.offload = operation::offload_state::rolled_back;
    protocol_.operations.fail_now(op, protocol_.losses.absence(op, lost_peer), false);
    if (root.health.aborted()) return;  // The abort has failed all the others.
  }
}

}  // namespace convene::mesh
