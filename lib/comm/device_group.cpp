#include "comm/device_group.hpp"

#include "comm/comm_op.hpp"

namespace convene::comm {
namespace {

// Other internal lanes are numbered as collectives are, from 0.
constexpr mesh::context_key setup_lane{.number = mesh::endless, .internal = true};

}  // namespace

device_group::device_group(comm::engine& owner, comm_state& of)
    : engine(owner),
      group(of),
      whole(*this, backend_setup::whole_group),
      lane_(owner.protocol.contexts.open(*of.ctx, setup_lane)) {
  for (const int peer : owner.settings.peers_without_gpu) {
    const int rank = of.ranks->rank_of(peer);
    if (rank >= 0) member_without_gpu_ = std::min(rank, member_without_gpu_.value_or(rank));
  }
}

backend_setup* device_group::setup_for(const detail::op_args& args, bool via_backend) {
  if (whole.is_ready()) return nullptr;
  if (!via_backend && !whole.is_eager()) return nullptr;
  if (whole.is_under_way()) return &whole;
  if (!via_backend) return nullptr;
  if (is_collective(args.kind) || group.ranks->size() == 1) return &whole;
  // The backend needs no help to make a communicator of one rank.
  if (args.peer == group.ranks->rank()) return nullptr;
  backend_setup& pair = pairs_.try_emplace(args.peer, *this, args.peer).first->second;
  return pair.is_ready() ? nullptr : &pair;
}

void device_group::wake_after_step(comm_op& op) noexcept {
  if (!core::is_linked<in_comm>(op)) waiting_.push_back(op);
}

void device_group::wake_waiters() noexcept {
  for (; !waiting_.empty(); waiting_.pop_front())
    engine.protocol.operations.make_runnable(waiting_.front());
}

template <class Visit>
void device_group::for_each_setup(Visit visit) {
  visit(whole);
  for (auto& entry : pairs_) visit(entry.second);
}

bool device_group::begin_closing() {
  bool has_any = false;
  for_each_setup([&](const backend_setup& setup) { has_any |= setup.is_ready(); });
  if (!has_any || lane_.health.broken()) return false;
  // As a group of its own, it keeps a pair's failed teardown from aborting what others still use.
  closing_ = &engine.protocol.contexts.open(lane_, {.kind = mesh::context_kind::split});
  engine.protocol.contexts.narrow(*closing_, group.ranks->peers());
  return true;
}

bool device_group::continue_closing() {
  const bool is_healthy = !lane_.health.broken() && !closing_->health.broken();
  bool waits = false;
  for_each_setup([&](backend_setup& setup) {
    if (is_healthy && setup.is_ready()) {
      const bool awaits_others = setup.peer == backend_setup::whole_group
                                     ? closing_->awaited > 0
                                     : closing_->of(group.ranks->peer_of(setup.peer)).awaited;
      if (!awaits_others) setup.tear_down(*closing_);
      waits = true;
    }
    waits |= setup.is_tearing_down();
  });
  return waits;
}

bool device_group::stop_closing() {
  bool has_stopped = true;
  for_each_setup([&](backend_setup& setup) {
    setup.cancel_step();
    has_stopped &= !setup.is_tearing_down();
  });
  return has_stopped;
}

void device_group::leave() {
  if (closing_ != nullptr) engine.protocol.contexts.leave(*closing_);
  engine.protocol.contexts.leave(lane_);
}

}  // namespace convene::comm
