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

void agreement::entry::post_requests(mesh::offload_tracker& offloads) {
  if (args.kind == op_kind::send) {
    stage_ = stage::ready;  // A sender sends no `ready` frame: its proposal stands for one.
    return offloads.post_send(mesh_op, sends_[0], args.peer, args.in.bytes());
  }
  if (args.kind == op_kind::recv)
    return offloads.post_receive(mesh_op, receives_[0], args.peer, args.out.bytes());

  const mesh::group& ranks = *mesh_op.ctx->ranks;
  for (std::size_t i = 0; i < sends_.size(); ++i) {
    const int other = (ranks.rank() + 1 + static_cast<int>(i)) % ranks.size();
    offloads.post_send(mesh_op, sends_[i], other,
                       piece_for(args, args.extras->send_counts, other, args.in.type));
    offloads.post_receive(mesh_op, receives_[i], other,
                          piece_for(args, args.extras->recv_counts, other, args.out.type));
  }
}

/// Resumes at the request that the last call stopped at, so that a stage takes linear time.
bool agreement::entry::has_heard_from_all() noexcept {
  const auto has_heard = [this](const mesh::agreement_request& req) {
    if (stage_ == stage::matching) return req.state == mesh::request::phase::matched;
    if (stage_ == stage::ready) return req.peer_ready;
    return stage_ == stage::proposed ? req.timestamp != 0 : req.peer_done;
  };
  while (heard_ < receives_.size() && has_heard(receives_[heard_])) ++heard_;
  if (heard_ < receives_.size()) return false;
  heard_ = 0;
  return true;
}

void agreement::entry::announce_ready(mesh::offload_tracker& offloads) {
  stage_ = stage::ready;
  for (const mesh::agreement_request& req : sends_) offloads.send(req, step::ready);
}

void agreement::entry::propose(mesh::offload_tracker& offloads, std::uint64_t proposal) {
  stage_ = stage::proposed;
  timestamp_ = proposal;
  for (const mesh::agreement_request& req : sends_) offloads.send(req, step::proposal, proposal);
}

void agreement::entry::order() noexcept {
  stage_ = stage::ordered;
  for (const auto& req : receives_) timestamp_ = std::max(timestamp_, req.timestamp);
}

void agreement::entry::announce_done(mesh::offload_tracker& offloads) {
  stage_ = stage::done;
  for (const mesh::agreement_request& req : sends_) offloads.send(req, step::done);
}

void agreement::begin(entry& e) {
  e.mesh_op.offload = commits_ ? offload_state::uncommitted : offload_state::independent;
  e.post_requests(protocol_.offloads);
  // Advance from the loop, not here: the caller may be about to compute for a long time.
  if (is_collective(e.args.kind)) protocol_.operations.make_runnable(e.mesh_op);
}

/// Takes `e` through every stage for which the other participants' frames have arrived.
void agreement::advance(entry& e) {
  const auto ends = [&e](entry::stage s) {
    return e.current_stage() == s && e.has_heard_from_all();
  };
  if (ends(entry::stage::matching)) e.announce_ready(protocol_.offloads);
  if (ends(entry::stage::ready)) propose(e);
  if (ends(entry::stage::proposed)) finalise(e);
  if (ends(entry::stage::done)) {
    protocol_.offloads.finish(e.mesh_op);
    protocol_.operations.make_runnable(e.mesh_op);
  }
}

void agreement::propose(entry& e) {
  // Committing takes the operation out of its context, where a sweep would no longer find it.
  protocol_.sweeps.bring_up_to_date(e.mesh_op);
  if (e.mesh_op.ctx == nullptr) return;
  if (commits_) protocol_.offloads.commit(e.mesh_op);
  const auto rank = static_cast<std::uint64_t>(protocol_.rank());
  e.propose(protocol_.offloads,
            registration_ ? registration_->propose(tick, rank) : (clock_ += tick) + rank);
  proposed_.insert(proposed_.end(), e);
}

/// Gives `e` its final timestamp, sorts it again, and moves the clock up to that timestamp.
void agreement::finalise(entry& e) {
  e.unlink();
  e.order();
  clock_ = std::max(clock_, e.timestamp() / tick * tick);
  if (registration_) registration_->advance_clock(clock_);
  proposed_.insert(proposed_.end(), e);
}

/// Returns the earliest entry that has not failed, and makes its timestamp this world's watermark.
agreement::entry* agreement::publish_first() {
  while (!proposed_.empty() && proposed_.begin()->mesh_op.ctx == nullptr)
    proposed_.erase(proposed_.begin());
  entry* first = proposed_.empty() ? nullptr : &*proposed_.begin();
  if (registration_)
    registration_->set_watermark(first != nullptr ? first->timestamp() : shared_order::nothing);
  return first;
}

agreement::entry* agreement::take_next() {
  entry* first = publish_first();
  if (first == nullptr || first->current_stage() != entry::stage::ordered) return nullptr;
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
    e.await_done();
    return advance(e);
  }
  if (e.args.kind == op_kind::send) e.announce_done(protocol_.offloads);
  protocol_.offloads.finish(e.mesh_op);
}

void agreement::confirm_done(entry& e) {
  if (e.mesh_op.ctx == nullptr) return;
  e.announce_done(protocol_.offloads);
  advance(e);
}

}  // namespace convene::backends
