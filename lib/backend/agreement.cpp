#include "backend/agreement.hpp"

#include <algorithm>

namespace convene::backends {
namespace {

using detail::op_kind;
using step = mesh::frames::agreement::step;
using offload_state = mesh::operation::offload_state;

/// The clock's step. A timestamp is the clock plus the rank, so no two proposals are equal.
constexpr std::uint64_t tick = mesh::max_peers;

std::size_t others_in(const mesh::operation& mesh_op) noexcept {
  return mesh_op.collective() ? static_cast<std::size_t>(mesh_op.ctx->ranks->size() - 1) : 1;
}

/// The bytes to or from `rank` in `all_to_all_v`, else 0: the signature covers all other sizes.
std::size_t piece_for(const detail::op_args& args, const std::vector<std::size_t>& counts, int rank,
                      dtype type) noexcept {
  if (args.kind != op_kind::all_to_all_v) return 0;
  return counts[static_cast<std::size_t>(rank)] * size_of(type);
}

}  // namespace

agreement::entry::entry(mesh::operation& op, const detail::op_args& arguments, core::pool& memory)
    : mesh_op(op),
      args(arguments),
      requests_(memory, op.collective() ? 2 * others_in(op) : 1),
      sends_(requests_.first(others_in(op))),
      receives_(requests_.last(others_in(op))) {}

std::vector<int> agreement::entry::not_done() const {
  std::vector<int> ranks;
  for (const mesh::agreement_request& req : receives_) {
    if (!req.peer_done) ranks.push_back(req.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

void agreement::begin(entry& e) {
  mesh::operation& mesh_op = e.mesh_op;
  const detail::op_args& args = e.args;
  mesh_op.offload = commits_ ? offload_state::uncommitted : offload_state::independent;
  if (args.kind == op_kind::send) {
    e.stage_ = entry::stage::ready;  // Its timestamp also says that it is ready.
    return protocol_.offloads.post_send(mesh_op, e.sends_[0], args.peer, args.in.bytes());
  }
  if (args.kind == op_kind::recv)
    return protocol_.offloads.post_receive(mesh_op, e.sends_[0], args.peer, args.out.bytes());

  const mesh::group& ranks = *mesh_op.ctx->ranks;
  for (std::size_t i = 0; i < e.sends_.size(); ++i) {
    const int other = (ranks.rank() + 1 + static_cast<int>(i)) % ranks.size();
    protocol_.offloads.post_send(mesh_op, e.sends_[i], other,
                                 piece_for(args, args.send_counts, other, args.in.type));
    protocol_.offloads.post_receive(mesh_op, e.receives_[i], other,
                                    piece_for(args, args.recv_counts, other, args.out.type));
  }
  // Advance from the loop, not here: the caller may be about to compute for a long time.
  protocol_.operations.make_runnable(mesh_op);
}

/// Whether every receive request `passes`. Resumes at the one that failed the last call, if any.
template <class Test>
bool agreement::all_peers(entry& e, Test passes) noexcept {
  while (e.passed_ < e.receives_.size() && passes(e.receives_[e.passed_])) ++e.passed_;
  if (e.passed_ < e.receives_.size()) return false;
  e.passed_ = 0;
  return true;
}

void agreement::advance(entry& e) {
  using stage = entry::stage;
  using request = const mesh::agreement_request&;
  if (e.stage_ == stage::matching &&
      all_peers(e, [](request req) { return req.state == mesh::request::phase::matched; })) {
    e.stage_ = stage::ready;
    for (request req : e.sends_) protocol_.offloads.send(req, step::ready);
  }
  if (e.stage_ == stage::ready && all_peers(e, [](request req) { return req.peer_ready; }))
    propose(e);
  if (e.stage_ == stage::proposed && all_peers(e, [](request req) { return req.timestamp != 0; }))
    finalise(e);
  if (e.stage_ == stage::done && all_peers(e, [](request req) { return req.peer_done; })) {
    protocol_.offloads.finish(e.mesh_op);
    protocol_.operations.make_runnable(e.mesh_op);
  }
}

void agreement::propose(entry& e) {
  // Committing takes the operation out of its context, where a sweep would no longer find it.
  protocol_.sweeps.bring_up_to_date(e.mesh_op);
  if (e.mesh_op.ctx == nullptr) return;
  e.stage_ = entry::stage::proposed;
  const auto rank = static_cast<std::uint64_t>(protocol_.rank());
  e.timestamp_ = registration_ ? registration_->propose(tick, rank) : (clock_ += tick) + rank;
  proposed_.insert(proposed_.end(), e);
  if (commits_) protocol_.offloads.commit(e.mesh_op);
  for (const mesh::agreement_request& req : e.sends_)
    protocol_.offloads.send(req, step::proposal, e.timestamp_);
}

void agreement::finalise(entry& e) {
  e.unlink();
  e.stage_ = entry::stage::ordered;
  for (const mesh::agreement_request& req : e.receives_)
    e.timestamp_ = std::max(e.timestamp_, req.timestamp);
  clock_ = std::max(clock_, e.timestamp_ / tick * tick);
  if (registration_) registration_->advance_clock(clock_);
  proposed_.insert(proposed_.end(), e);
}

/// Returns the earliest entry that has not failed, and makes its timestamp this world's watermark.
agreement::entry* agreement::publish_first() {
  while (!proposed_.empty() && proposed_.begin()->mesh_op.ctx == nullptr)
    proposed_.erase(proposed_.begin());
  entry* first = proposed_.empty() ? nullptr : &*proposed_.begin();
  if (registration_)
    registration_->set_watermark(first != nullptr ? first->timestamp_ : shared_order::nothing);
  return first;
}

agreement::entry* agreement::take_next() {
  entry* first = publish_first();
  if (first == nullptr || first->stage_ != entry::stage::ordered) return nullptr;
  if (registration_ && !registration_->is_first()) return nullptr;
  first->unlink();
  return first;
}

void agreement::unblock(entry& e) {
  e.unlink();
  if (registration_) publish_first();
}

void agreement::succeed(entry& e) {
  if (e.mesh_op.ctx == nullptr) return;
  if (e.args.kind == op_kind::recv) {
    e.stage_ = entry::stage::done;
    return advance(e);
  }
  if (e.args.kind == op_kind::send) protocol_.offloads.send(e.sends_[0], step::done);
  protocol_.offloads.finish(e.mesh_op);
}

void agreement::confirm_done(entry& e) {
  if (e.mesh_op.ctx == nullptr) return;
  e.stage_ = entry::stage::done;
  for (const mesh::agreement_request& req : e.sends_) protocol_.offloads.send(req, step::done);
  advance(e);
}

}  // namespace convene::backends
