// The engine's handling of communicators: how they come to be, break, and leave.

#include <algorithm>

#include "comm/engine.hpp"
#include "comm/identity.hpp"
#include "comm/membership.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

using detail::op_kind;

// Fewer than one write takes, so that a later notice is not left waiting behind their notices.
constexpr unsigned lanes_per_catch_up = 8;
constexpr auto catch_up_time = std::chrono::microseconds(100);
// Closing a lane may take a system call.
constexpr int lanes_per_sweep = 32;
constexpr int closes_per_turn = 256;

}  // namespace

std::shared_ptr<session> engine::make_group(const mesh::lane& l, std::uint64_t id) const {
  return std::make_shared<session>(l.ranks, cpu::facts_of(*l.ranks, hosts_, settings_.algorithm),
                                   id);
}

std::shared_ptr<session> engine::open_world() {
  auto world = make_group(node_.world(), settings_.id);
  submit([this, world] {
    world->closing = stage_ != stage::open;
    if (world->closing) return;
    world->attached = std::move(world_attachment_);
    enrol(world, node_.world());
    if (gpu_) begin_gpu_setup(*world);
  });
  return world;
}

std::shared_ptr<session> engine::open_lane(const std::shared_ptr<session>& parent,
                                           std::uint64_t id) {
  auto s = std::make_shared<session>(parent, id);
  submit([this, s] {
    s->closing = true;
    if (failure_) return;
    settle_short_step();
    if (is_behind()) bring_up_to_date(*s->parent);
    if (s->parent->closing) return;
    s->closing = false;
    enrol(s, node_.open(*s->parent->lane, {.number = s->number}));
    // Otherwise the notice is left for the lane's first operation to write, with its own frames.
    if (++lanes_opened_ % lanes_per_catch_up == 0) catch_up();
  });
  return s;
}

/// A rank whose lanes never wait for anything would never read, and so never learn that it may
/// forget them.
void engine::catch_up() {
  links_.write();
  if (node_.awaits_openings()) {
    const core::time_point until = core::clock::now() + catch_up_time;
    while (read_outside_poll() && node_.awaits_openings() && core::clock::now() < until) continue;
    links_.write();
  }
  note_idleness();
}

void engine::enrol(const std::shared_ptr<session>& s, mesh::lane& l) {
  s->lane = &l;
  s->self = s;
  s->parent ? s->parent->lanes.push_back(*s) : groups_.push_back(*s);
}

/// The new group's lane is opened first, so that however the call ends here, the others hear of it.
void engine::begin_forming(job& j) {
  session& s = j.owner;
  j.extras = std::make_unique<job_extras>();
  if (j.kind() == op_kind::split) {
    j.extras->table.emplace(*s.ranks, j.user.args.color, j.user.args.key);
    j.extras->formed = &node_.open(*s.lane, {mesh::lane_kind::split, s.lane->started});
  } else {
    j.extras->formed = &node_.begin_shrink(j, *s.lane, settings_.quorum);
  }
}

void engine::end_forming(job& j) {
  mesh::lane& l = *j.extras->formed;
  if (const auto& table = j.extras->table; table && !j.failure) {
    std::vector<int> peers = table->members(*j.owner.ranks);
    if (!peers.empty()) node_.narrow(l, std::move(peers));
  }
  if (l.forming && j.kind() == op_kind::shrink) {
    node_.put_away_shrink(l);
  } else if (l.forming) {
    node_.leave(l);
  } else {
    auto formed = make_group(l, id_of_group(settings_.id, l));
    enrol(formed, l);
    if (backend_) attach_backend(*formed);
    result_of<communicator>(j.user) = detail::membership::make_handle(
        std::static_pointer_cast<engine>(shared_from_this()), formed);
  }
  links_.write();
}

void engine::begin_watch(job& j) {
  if (j.owner.lane == nullptr) {
    j.failure = j.owner.has_been_closed();
    return end(j);
  }
  j.owner.watchers.push_back(j);
  node_.watch(j, *j.owner.lane);
  schedule(j, core::clock::now());
}

void engine::end_watch(job& j) {
  if (!j.failure) result_of<error>(j.user) = j.owner.lane->why_watches_end();
}

void engine::abort(const std::shared_ptr<session>& s, error cause) {
  submit([this, s, why = std::move(cause)] {
    if (failure_) return;
    settle_short_step();
    break_family(*s, why);
    links_.write();
    abandon_broken_groups();
    note_idleness();
  });
}

void engine::break_family(session& s, const error& cause) {
  if (s.lane != nullptr) return node_.abort(*s.lane, cause);
  if (s.aborted || s.lanes.empty()) return;
  s.aborted = cause;
  sweep_lanes(s);
  // What a backend has committed to ends only with its group, whose lane outlives its leaving.
  session* held = &s;
  while (held->lane == nullptr && !held->lanes.empty()) held = &held->lanes.front();
  if (!s.parent && held->lane != nullptr) node_.abort(held->lane->root(), cause);
}

void engine::release(const std::shared_ptr<session>& s) {
  s->give_back_id();
  submit([this, s] {
    if (failure_ || std::exchange(s->closing, true)) return;
    settle_short_step();
    advance_closing(*s);
    note_idleness();
  });
}

void engine::begin_close(job& j) {
  session& s = j.owner;
  schedule(j, core::clock::now());
  if (s.self) {
    s.closers.push_back(j);
    close_family(s);
  } else {
    s.give_back_id();
    await_delivery(j);
  }
  note_idleness();
}

void engine::close_family(session& s) {
  s.closing = s.closes_lanes = true;
  s.lanes.empty() ? advance_closing(s) : sweep_lanes(s);
}

/// As in the mesh, the lanes hear of a close or an abort a slice at a time.
void engine::sweep_lanes(session& s) {
  s.lanes.begin_sweep();
  if (!mesh::is_linked<mesh::in_sweep>(s)) sweeping_.push_front(s);
  if (!in_sweep_) sweep_sessions();
}

void engine::sweep_sessions() {
  in_sweep_ = true;
  for (int steps = 0; steps < lanes_per_sweep && !sweeping_.empty(); ++steps) {
    session& s = sweeping_.front();
    if (session* lane = s.lanes.next()) {
      inherit(*lane);
    } else {
      sweeping_.pop_front();
      advance_closing(s);
    }
  }
  in_sweep_ = false;
}

void engine::inherit(session& s) {
  const std::shared_ptr<session> alive = s.self;
  if (s.parent->aborted) break_family(s, s.parent->aborted);
  if (s.parent->closes_lanes && !s.closes_lanes) close_family(s);
}

/// So that what begins on `s` finds it closed or broken, even if no sweep has come to it yet.
void engine::bring_up_to_date(session& s) {
  if (s.parent) {
    bring_up_to_date(*s.parent);
    if (s.self) inherit(s);
  }
  if (s.lane != nullptr) node_.bring_up_to_date(*s.lane);
}

/// `s` may be gone when it returns.
void engine::advance_closing(session& s) {
  if (!s.closing || s.operations > 0) return;
  if (s.lane != nullptr) {
    while (!s.watchers.empty()) interrupt(s.watchers.front(), s.has_been_closed());
    node_.leave(*std::exchange(s.lane, nullptr));
    s.give_back_id();
    links_.write();
  }
  if (!s.lanes.empty() || !s.self) return;

  const std::shared_ptr<session> alive = std::move(s.self);
  mesh::unlink<in_family>(s);
  mesh::unlink<mesh::in_sweep>(s);
  s.attached.reset();
  if (s.parent) advance_closing(*s.parent);
  if (groups_.empty() && stage_ == stage::open) {
    stage_ = stage::leaving;
    linger_until_ = core::after(core::clock::now(), settings_.liveness);
  }
  while (!s.closers.empty()) await_delivery(s.closers.front());
}

void engine::await_delivery(job& j) {
  mesh::unlink<in_session>(j);
  if (stage_ == stage::closed) return end(j);
  j.extras->goodbyes = node_.mark_notices(*j.owner.ranks);
  j.extras->gives_up = core::after(core::clock::now(), settings_.liveness);
  if (stage_ == stage::open && j.owner.parent && j.extras->goodbyes.empty()) return end(j);
  delivering_[j.owner.ranks.get()].push_back(j);
  next_check_ = {};
}

/// The last close ends with the links. Any other ends once its goodbyes are written; and a group's
/// also waits for the peers' kernels, in case the process exits next, unless traffic goes on.
/// After `liveness`, a close waits only for data that a success here relies on.
void engine::advance_delivery(core::time_point now) {
  const auto is_overdue = [now](const auto& entry) {
    return !entry.second.empty() && now >= entry.second.front().extras->gives_up;
  };
  if (stage_ == stage::leaving && std::ranges::any_of(delivering_, is_overdue) &&
      links_.has_delivered_data()) {
    close_links();
  }
  if (stage_ != stage::open) return;
  int ended = 0;
  for (auto& entry : delivering_) {
    while (!entry.second.empty()) {
      if (ended == closes_per_turn) {
        next_check_ = {};
        return;
      }
      job& j = entry.second.front();
      const bool overdue = is_overdue(entry);
      if (!overdue && !node_.has_sent(j.extras->goodbyes)) break;
      j.extras->goodbyes.clear();
      const bool may_exit = !j.owner.parent && operations_ == 0;
      if (may_exit && !(overdue ? links_.has_delivered_data() : links_.drained())) break;
      end(j);
      ++ended;
    }
  }
  std::erase_if(delivering_, [](const auto& entry) { return entry.second.empty(); });
}

bool engine::has_delivered() const noexcept {
  return stage_ == stage::open && std::ranges::any_of(delivering_, [this](const auto& entry) {
           if (entry.second.empty()) return false;
           const mesh::notice_mark& goodbyes = entry.second.front().extras->goodbyes;
           return !goodbyes.empty() && node_.has_sent(goodbyes);
         });
}

/// With no operation left, what remains to do is to deliver notices, and perhaps to close the
/// links.
void engine::note_idleness() {
  if (operations_ > 0 || stage_ == stage::closed) return;
  if (stage_ == stage::leaving) {
    if (!node_.has_output() && links_.drained()) close_links();
  } else if (!node_.has_output()) {
    linger_until_.reset();
  } else if (!linger_until_) {
    linger_until_ = core::after(core::clock::now(), settings_.liveness);
  }
}

void engine::close_links() {
  stage_ = stage::closed;
  linger_until_.reset();
  unwatch_all();
  links_.clear();
  backend_.reset();
  for (auto& entry : delivering_) {
    while (!entry.second.empty()) end(entry.second.front());
  }
  delivering_.clear();
}

}  // namespace convene::comm
