#include "graph/calls.hpp"

#include <algorithm>

#include "core/failure.hpp"

namespace convene::graphs {

asio::cancellation_slot input_use::begin(call* from) noexcept {
  owner = from;
  if (from == nullptr) return {};
  from->input_uses.push_back(*this);
  return cancellation.slot();
}

call& call_table::add(detail::plan_call& user) {
  const auto usual = user.verb == detail::plan_verb::serve ? forever : engine_.usual_timeout();
  auto made = std::make_shared<call>();
  call& c = *made;
  c.self = std::move(made);
  c.user = &user;
  c.timeout = std::max(user.opts.timeout.value_or(usual), saturating_duration());
  c.began = core::clock::now();
  c.bytes = user.input.size_bytes();
  c.deadline = core::after(c.began, c.timeout);
  all_.insert(all_.end(), c);
  return c;
}

void call_table::decide(call& c, const error& outcome) {
  c.decided = true;
  core::unlink<call>(c);
  if (outcome) c.user->result = core::within(to_string(c.user->verb), outcome);
  if (c.input_uses.empty()) return engine_.complete_source_op(remove(c));
  static_cast<core::sorted_hook&>(c).unlink();
  c.deadline = core::never;
  all_.insert(all_.end(), c);
}

void call_table::decide_all(queue& q, const error& outcome) {
  while (!q.empty()) decide(q.front(), outcome);
}

void call_table::fail_all(const error& cause) noexcept {
  while (!empty()) {
    call& c = *all_.begin();
    if (!c.decided) c.user->result = core::within(to_string(c.user->verb), cause);
    engine_.complete_source_op(remove(c));
  }
}

void call_table::end_use(input_use& use) {
  call* const c = std::exchange(use.owner, nullptr);
  core::unlink<input_use>(use);
  if (c != nullptr && c->input_uses.empty() && c->decided) engine_.complete_source_op(remove(*c));
}

call* call_table::overdue(core::time_point now) noexcept {
  return !empty() && next_deadline() <= now ? &*all_.begin() : nullptr;
}

std::vector<const call*> call_table::oldest(std::size_t most) const {
  std::vector<const call*> calls;
  for (const call& c : all_) calls.push_back(&c);
  comm::keep_least(calls, most, &call::began);
  return calls;
}

std::vector<detail::plan_call*> call_table::take_all() {
  std::vector<detail::plan_call*> users;
  while (!empty()) users.push_back(&remove(*all_.begin()));
  return users;
}

detail::plan_call& call_table::remove(call& c) noexcept {
  // A cancellation on another thread may hold it a little longer.
  const std::shared_ptr<call> last = std::move(c.self);
  core::unlink<call>(c);
  static_cast<core::sorted_hook&>(c).unlink();
  return *std::exchange(c.user, nullptr);
}

}  // namespace convene::graphs
