#include "stand_in/streams.hpp"

#include <algorithm>
#include <thread>

namespace stand_in {
namespace {

// The thread leaves an idle stream, since nobody destroys the default ones.
void serve_stream(const std::shared_ptr<stream>& self) {
  lock held = take_lock();
  device& owner = self->owner;
  const auto has_work = [&] { return !self->queue.empty() || self->destroyed; };
  while (self->woken.wait_for(held, std::chrono::milliseconds(20), has_work) &&
         !self->queue.empty()) {
    const work next = std::move(self->queue.front());
    self->queue.pop_front();
    wait_for_all(held, next.after);
    owner.jitter(held);
    if (next.run && (owner.sticky_error == 0 || next.despite_error)) next.run(held);
    ++self->finished;
    owner.changed.notify_all();
  }
  std::erase(owner.active, self);
}

}  // namespace

bool mark::reached() const {
  return !on || on->finished >= position || on->owner.sticky_error != 0;
}

void mark::wait(lock& held) const {
  while (!reached()) on->owner.changed.wait(held);
}

std::vector<mark> stream::predecessors() {
  std::vector<mark> marks{tail()};
  const bool is_legacy = this == owner.legacy.get();
  for (const auto& other : owner.active)
    if (is_legacy ? other->blocking : blocking && other == owner.legacy)
      marks.push_back(other->tail());
  return marks;
}

mark stream::push(work next) {
  if (capturing) {
    next.after.clear();
    captured.emplace_back([node = std::move(next)](stream& on) { on.push(node); });
    return {};
  }
  for (mark& each : predecessors())
    if (each.on.get() != this) next.after.push_back(std::move(each));
  queue.push_back(std::move(next));
  ++queued;
  if (std::ranges::find(owner.active, shared_from_this()) == owner.active.end()) {
    owner.active.push_back(shared_from_this());
    std::thread(serve_stream, shared_from_this()).detach();
  }
  woken.notify_one();
  return tail();
}

std::vector<mark> tails(device& owner) {
  std::vector<mark> marks;
  marks.reserve(owner.active.size());
  for (const auto& each : owner.active) marks.push_back(each->tail());
  return marks;
}

bool all_reached(const std::vector<mark>& marks) {
  return std::ranges::all_of(marks, &mark::reached);
}

void wait_for_all(lock& held, const std::vector<mark>& marks) {
  for (const mark& each : marks) each.wait(held);
}

}  // namespace stand_in
