#include "mesh/protocol.hpp"

#include <algorithm>

namespace convene::mesh {
namespace {

using phase = request::phase;

// A larger send would be copied twice whenever its receive is late, as a user's often is.
constexpr std::size_t max_eager_send = std::size_t{64} << 10;

// An operation may send to every peer in one step, and a step must be short.
constexpr std::size_t max_direct_payload = std::size_t{8} << 10;

header address_of(const operation& op, frame_type type) noexcept {
  return {.type = type, .context_id = op.ctx->id, .sequence = op.sequence, .sig = op.sig};
}

}  // namespace

protocol::protocol(int rank, int size, const limits& most, core::pool& memory)
    : rank_(rank),
      size_(size),
      limits_(most),
      pool_(memory),
      peers_(static_cast<std::size_t>(size)) {
  try {
    make_world();
  } catch (...) {
    clear();
    throw;
  }
}

void protocol::make_world() {
  world_ = &make_context(nullptr, {});
  world_->ranks = std::make_shared<const group>(group::everyone(rank_, size_));
  world_->id = 0;
  for (int peer = 0; peer < size_; ++peer) {
    of(peer).credit = limits_.bytes;
    learn_id(*world_, peer, 0);
  }
}

protocol::~protocol() { clear(); }

/// Walks only the lists that own things, since after an exception other pointers may be invalid.
void protocol::clear() noexcept {
  while (!dropped_.empty()) send_queue::discard(dropped_.front());
  while (!unexpected_.empty()) release(unexpected_.front());
  while (!streams_.empty()) pool_.destroy(streams_.front());
  while (!contexts_.empty()) pool_.destroy(contexts_.front());
  for (peer_state& p : peers_) {
    p.disconnected = true;
    p.writing = false;
    p.recent = nullptr;
    p.out.clear();
    p.contexts.clear();
    p.sending.clear();
    p.receiving.clear();
    p.streams.clear();
  }
  new_writers_.clear();
  writers_ = 0;
  sweeping_ = behind_ = false;
}

void protocol::begin_collective(operation& op, context& ctx, const signature& sig,
                                const error& rejected) {
  op.sig = sig;
  op.ctx = &ctx;
  op.sequence = ctx.started++;
  op.check_received = ctx.ranks->size() == 1;
  op.check_sent = op.check_received || op.sent_ahead;
  ctx.live.push_back(&op);

  const error prefailed = ctx.prefailed.take(op.sequence);
  if (rejected) {
    fail_operation(op, rejected, !prefailed && !ctx.broken);
  } else if (prefailed || ctx.broken) {
    fail_operation(op, prefailed ? prefailed : ctx.broken, false);
  } else if (ctx.lost) {
    fail_operation(op, ctx.lost, true);
  } else if (op.sequence >= ctx.member_left_at) {
    fail_operation(op, ctx.member_left, false);
  }
  if (!ctx.unexpected.empty() && ctx.unexpected.begin()->first == op.sequence)
    adopt_unexpected(op, ctx);
}

void protocol::begin_point_to_point(operation& op, context& ctx, const signature& sig, int rank,
                                    std::uint32_t tag) {
  op.sig = sig;
  op.ctx = &ctx;
  op.sequence = tag;
  op.peer = ctx.ranks->peer_of(rank);
  op.check_sent = op.check_received = true;
  ctx.point_to_point.push_back(op);
  if (ctx.broken) fail_operation(op, ctx.broken, false);
}

void protocol::begin_on_stream(operation& op, stream& s, const signature& sig) {
  begin_point_to_point(op, *s.ctx, sig, s.ctx->ranks->rank_of(s.peer), 0);
  op.sequence = stream::first_tag + s.address;
  op.on_stream = &s;
  // This rank may have left the context, with the sweep that ends its streams still to come.
  if (op.ctx != nullptr && op.ctx->left) fail_operation(op, op.ctx->why_unusable(), false);
}

void protocol::watch(operation& op, context& ctx) {
  op.sig = {.kind = detail::op_kind::failed};
  op.ctx = &ctx;
  if (!ctx.ends_watches()) return ctx.watchers.push_back(op);
  finish(op);
  make_runnable(op);
}

bool protocol::write_now(peer_state& p, const header& head, const std::byte* payload) noexcept {
  if (head.length > max_direct_payload || !p.can_write_now(head.length)) return false;
  p.rings->out.push(&head, {payload, head.length});
  used_rings_ = true;
  return true;
}

void protocol::track(operation& op, request& req, int peer, std::size_t size, phase state) {
  req.owner = &op;
  req.peer = peer;
  req.size = size;
  req.moved = 0;
  req.state = state;
  op.requests.push_back(req);
}

void protocol::make_rts(const operation& op, request& req, peer_state& p) noexcept {
  req.head = address_of(op, frame_type::rts);
  req.head.length = sizeof req.size;
  req.head.number = ++p.last_rts_sent;
  req.payload = reinterpret_cast<const std::byte*>(&req.size);
}

void protocol::send(operation& op, request& req, int rank, std::span<const std::byte> data) {
  req.rank = rank;
  if (op.ctx == nullptr || op.sent_ahead) return;
  const int peer = op.ctx->ranks->peer_of(rank);
  peer_state& p = of(peer);
  if (is_absent(*op.ctx, peer)) {
    track(op, req, peer, data.size(), phase::posted);
    return fail_for_absent(op, peer);
  }
  op.check_sent = op.check_sent || peer == op.ctx->ranks->next();
  const std::size_t limit =
      op.point_to_point() ? std::min(p.max_payload, max_eager_send) : p.max_payload;
  traffic_.count_sent(data.size());
  if (expose(p, op, data)) {
    make_rts(op, req, p);
    req.head.detail = 1;
  } else if (data.size() <= limit && credit_for(data.size()) <= p.credit) {
    p.credit -= credit_for(data.size());
    req.head = address_of(op, frame_type::eager);
    req.head.length = static_cast<std::uint32_t>(data.size());
    req.payload = data.data();
    if (write_now(p, req.head, req.payload)) {
      if (op.point_to_point()) {
        finish(op);
        make_runnable(op);
      }
      return;
    }
  } else {
    make_rts(op, req, p);
  }
  track(op, req, peer, data.size(), phase::queued);
  req.source = data.data();
  if (req.head.type == frame_type::rts && write_now(p, req.head, req.payload))
    return frame_sent(req);
  p.out.push(req);
  want_write(peer);
}

void protocol::receive(operation& op, request& req, int rank, std::span<std::byte> data,
                       consumer* sink) {
  req.target = data.data();
  req.sink = sink;
  post_receive(op, req, rank, data.size());
}

void protocol::post_receive(operation& op, request& req, int rank, std::size_t size) {
  req.rank = rank;
  if (op.ctx == nullptr) return;
  context& ctx = *op.ctx;
  const int peer = ctx.ranks->peer_of(rank);
  track(op, req, peer, size, phase::posted);

  match_queues& queues = op.on_stream != nullptr ? op.on_stream->messages
                         : op.point_to_point()   ? ctx.tags[context::tag_key(peer, op.sequence)]
                                                 : op.messages;
  const auto waiting = std::find_if(queues.unexpected.begin(), queues.unexpected.end(),
                                    [peer](const unexpected_frame& f) { return f.peer == peer; });
  if (waiting != queues.unexpected.end()) {
    match_unexpected(req, *waiting);
    if (op.point_to_point()) ctx.erase_if_empty(peer, op.sequence);
    return;
  }
  queues.posted.push_back(req);
  if (is_absent(ctx, peer)) fail_for_absent(op, peer);
}

void protocol::send_check(operation& op) {
  if (op.ctx == nullptr || std::exchange(op.check_sent, true)) return;
  const int next = op.ctx->ranks->next();
  if (is_absent(*op.ctx, next)) return;
  traffic_.count_sent(0);
  op.own.head = address_of(op, frame_type::check);
  if (write_now(of(next), op.own.head, nullptr)) return;
  track(op, op.own, next, 0, phase::queued);
  of(next).out.push(op.own);
  want_write(next);
}

void protocol::query_status(operation& op) {
  if (op.ctx == nullptr || !op.collective()) return;
  for (const int peer : op.ctx->ranks->peers()) {
    // Queries would only pile up behind frames that a peer is not reading.
    if (peer != rank_ && op.ctx->of(peer).started <= op.sequence && of(peer).out.empty()) {
      send_control(peer, address_of(op, frame_type::status_query));
    }
  }
}

std::vector<int> protocol::awaited(operation& op) const {
  const context& ctx = *op.ctx;
  std::vector<int> ranks;
  const auto add = [&](int peer) { ranks.push_back(ctx.ranks->rank_of(peer)); };
  if (op.point_to_point() && op.own.timestamp == 0) add(op.peer);
  const peer_set voters = ctx.shrink && ctx.shrink->call == &op ? links_in(ctx).linked : peer_set();
  for (const int peer : ctx.ranks->peers()) {
    if (op.collective()
            ? peer != rank_ && ctx.of(peer).started <= op.sequence
            : voters[static_cast<std::size_t>(peer)] && ctx.shrink->votes.awaits(peer)) {
      add(peer);
    }
  }
  if (!ranks.empty() || !op.collective()) return ranks;
  if (op.is_offloaded()) {
    ranks = awaited_in_agreement(op);
  } else {
    for (const request& req : op.requests) add(req.peer);
    if (!op.check_received) add(ctx.ranks->previous());
  }
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void protocol::finish(operation& op) {
  if (op.ctx == nullptr) return;
  context& ctx = *std::exchange(op.ctx, nullptr);
  if (op.wrote_to_kernel && !op.failure) {
    for (const int peer :
         op.collective() ? std::span(ctx.ranks->peers()) : std::span<const int>(&op.peer, 1))
      rely_on_written(peer);
  }
  if (!op.collective() || op.offload >= operation::offload_state::committed) {
    if (ctx.shrink && ctx.shrink->call == &op) ctx.shrink->call = nullptr;
    unlink<in_owner>(op);
    return;
  }
  if (!op.messages.unexpected.empty()) discard_all(op.messages.unexpected);
  ctx.live[op.sequence - ctx.first_live()] = nullptr;
  while (!ctx.live.empty() && ctx.live.front() == nullptr) ctx.live.pop_front();
}

void protocol::complete(request& req) {
  req.state = phase::idle;
  unlink<in_owner>(req);
  make_runnable(*req.owner);
  // Nothing that happens from now on may fail a send or receive that has succeeded.
  if (req.owner->point_to_point()) finish(*req.owner);
}

void protocol::want_write(int peer) {
  if (std::exchange(of(peer).writing, true)) return;
  new_writers_.push_back(peer);
  ++writers_;
}

void protocol::send_control(int peer, header head, std::string_view payload) {
  peer_state& p = of(peer);
  head.length = static_cast<std::uint32_t>(payload.size());
  if (p.disconnected || write_now(p, head, reinterpret_cast<const std::byte*>(payload.data())))
    return;
  p.out.push_control(head, std::string(payload));
  want_write(peer);
}

/// Also sends to members that have left, since they may still hold children of `ctx`.
void protocol::send_control_to_all(const context& ctx, header head, std::string_view payload) {
  head.context_id = ctx.id;
  if (ctx.id == context::no_id) return;
  for (const int peer : ctx.ranks->peers()) {
    if (peer != rank_) send_control(peer, head, payload);
  }
}

bool protocol::has_output() const noexcept {
  return has_writers() && std::any_of(peers_.begin(), peers_.end(),
                                      [](const peer_state& p) { return !p.out.empty(); });
}

control_mark protocol::mark_controls(const group& ranks) const {
  control_mark mark;
  for (const int peer : ranks.peers()) {
    const send_queue& out = of(peer).out;
    if (out.controls_gone() < out.controls_queued()) mark.emplace_back(peer, out.controls_queued());
  }
  return mark;
}

bool protocol::has_sent(const control_mark& mark) const noexcept {
  return std::ranges::all_of(mark, [this](const auto& entry) {
    return of(entry.first).out.controls_gone() >= entry.second;
  });
}

std::size_t protocol::outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) {
  peer_state& p = of(peer);
  if (!p.out.empty()) return p.out.gather(frames, bytes);
  if (std::exchange(p.writing, false)) --writers_;
  return 0;
}

void protocol::written(int peer, std::size_t bytes) {
  of(peer).out.consume(bytes, [this](request& req) { frame_sent(req); });
  if (!of(peer).flush_watches.empty()) end_flush_watches(of(peer));
  if (of(peer).relies_on_queue) rely_on_queued(peer);
}

void protocol::frame_sent(request& req) {
  peer_state& p = of(req.peer);
  req.owner->wrote_to_kernel |= p.rings == nullptr;
  if (req.head.type == frame_type::rts) {
    req.state = phase::rts_sent;
    // An offloaded collective gets a peer's agreement frames on the peer's RTS, not on this one.
    if (!req.owner->is_offloaded() || req.owner->point_to_point())
      p.sending.emplace(req.head.number, &req);
    return;
  }
  req.moved += req.head.length;
  if (req.moved < req.size) {
    p.out.push_data(req, p.max_payload);
    return;
  }
  if (req.state == phase::sending) p.sending.erase(req.head.number);
  complete(req);
}

}  // namespace convene::mesh
