// A lane may hold a million operations and a group 100,000 lanes, and ending them all in one call
// would hold up the loop. So a failure or a leaving only changes the lane's own state. A *sweep*
// then visits what the lane holds, one thing at a step, and applies to it whatever that state says
// by then. The call that begins a sweep does the first slice, which is all of it unless there are
// very many.

#include <algorithm>

#include "mesh/node.hpp"

namespace convene::mesh {

void node::sweep_operations(lane& l) {
  l.point_to_point.begin_sweep();
  l.lines.begin_sweep();
  if (!l.boards.empty()) l.next_board = l.boards.begin()->first;
  begin_sweep(l);
}

void node::sweep_children(lane& l) {
  l.children.begin_sweep();
  begin_sweep(l);
}

void node::begin_sweep(lane& l) {
  if (is_linked<in_sweep>(l)) return;
  fresh_.push_front(l);
  if (!sweeping_) run_sweeps(false);
}

void node::sweep() {
  run_sweeps(true);
  tidy_lanes();
}

void node::finish_sweeps() {
  while (behind_) run_sweeps(true);
}

/// The backlog is only for `sweep`, since it may destroy things that another caller is using.
void node::run_sweeps(bool with_backlog) {
  sweeping_ = true;
  for (int steps = 0; steps < limits_.slice; ++steps) {
    if (fresh_.empty()) {
      if (!with_backlog || !step_backlog()) break;
    } else if (lane& l = fresh_.front(); !step(l)) {
      unlink<in_sweep>(l);
      reconsider(l);
    }
  }
  backlog_.splice(with_backlog ? backlog_.begin() : backlog_.end(), fresh_);
  sweeping_ = false;
  behind_ = !backlog_.empty() || !lanes_.is_swept() || !dropped_.empty();
}

/// Returns false if there is none.
bool node::step_backlog() {
  if (!backlog_.empty()) {
    fresh_.splice(fresh_.end(), backlog_, backlog_.begin());
    if (!step(fresh_.back())) {
      reconsider(fresh_.back());
      fresh_.pop_back();
    }
  } else if (lane* l = lanes_.next()) {
    behind_ = true;
    if (l->opened()) bring_up_to_date(*l);
  } else if (!dropped_.empty()) {
    outbox::discard(dropped_.front());
  } else {
    return false;
  }
  return true;
}

void node::bring_up_to_date(lane& l) {
  if (!behind_) return;
  if (l.parent != nullptr) {
    bring_up_to_date(*l.parent);
    if (!l.parent->children.is_swept()) inherit(l);
  }
  hear_of_losses(l);
}

void node::bring_up_to_date(exchange& x) {
  if (!behind_ || x.home == nullptr) return;
  bring_up_to_date(*x.home);
  if (x.home == nullptr) return;
  if (x.point_to_point()) return check_point_to_point(x);
  for (const lane::failing_range& range : x.home->failing) {
    if (x.sequence >= range.next && x.sequence < range.end)
      return abandon(x, error(range.cause), range.tell);
  }
}

/// Returns false if the lane's sweep is over.
bool node::step(lane& l) {
  if (!l.failing.empty()) {
    fail_next_collective(l);
  } else if (exchange* x = l.point_to_point.next()) {
    check_point_to_point(*x);
  } else if (l.next_board) {
    fail_next_listener(l);
  } else if (line* w = l.lines.next()) {
    check_line(*w);
  } else if (!l.watchers.empty() && l.ends_watches()) {
    make_ready(l.watchers.front());
    finish(l.watchers.front());
  } else if (lane* child = l.children.next()) {
    inherit(*child);
  } else {
    return (l.broken || l.left) && discard_next_arrival(l);
  }
  return true;
}

/// It sends one notice for each run of collectives, since there may be very many.
void node::fail_next_collective(lane& l) {
  lane::failing_range& range = l.failing.front();
  const std::uint64_t sequence = std::max(range.next, l.first_live());
  exchange* const x = sequence < range.end ? l.find(sequence) : nullptr;
  if (x == nullptr || sequence != range.next) {
    if (range.tell && range.untold < range.next)
      tell_failed(l, range.untold, range.next, range.cause);
    range.untold = x != nullptr ? sequence : sequence + 1;
  }
  range.next = sequence + 1;
  if (sequence >= range.end) l.failing.pop_front();
  if (x != nullptr) abandon(*x, error(range.cause), false);
}

void node::check_point_to_point(exchange& x) {
  const lane& l = *x.home;
  // A queued send leaves a notice in its place. Otherwise a later one, which the sweep has yet to
  // reach, could go out first and meet its receive.
  const bool is_queued =
      !x.transfers.empty() && x.transfers.front().state == transfer::phase::queued;
  if (l.broken) return abandon(x, l.broken, is_queued);
  // A peer that sends its stamp and then leaves has done its part, or it would have said so.
  if (l.of(x.peer).left ? x.own.stamp == 0 : of(x.peer).gone) abandon(x, absence(l, x.peer), false);
}

/// For a lane that has no receive posted. Returns false if there is none.
bool node::discard_next_arrival(lane& l) {
  if (l.tags.empty()) return false;
  list<arrival, in_queue>& arrived = l.tags.begin()->second.arrived;
  if (!arrived.empty()) {
    free_budget(arrived.front().peer, arrived.front().head);
    release(arrived.front());
  }
  if (arrived.empty()) l.tags.erase(l.tags.begin());
  return true;
}

}  // namespace convene::mesh
