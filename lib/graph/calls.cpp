#include "graph/calls.hpp"

#include <algorithm>

#include "core/failure.hpp"

namespace convene::graphs {

asio::cancellation_slot loan::begin(call* from) noexcept {
  lender = from;
  if (from == nullptr) return {};
  from->loans.push_back(*this);
  return recall.slot();
}

call& call_book::add(detail::plan_call& user) {
  const auto usual = user.verb == detail::plan_verb::serve ? forever : host_.usual_timeout();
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

void call_book::decide(call& c, const error& outcome) {
  c.decided = true;
  core::unlink<call>(c);
  if (outcome) c.user->result = core::within(to_string(c.user->verb), outcome);
  if (c.loans.empty()) return host_.end_elsewhere(remove(c));
  static_cast<core::sorted_hook&>(c).unlink();
  c.deadline = core::never;
  all_.insert(all_.end(), c);
}

void call_book::decide_all(queue& q, const error& outcome) {
  while (!q.empty()) decide(q.front(), outcome);
}

void call_book::fail_all(const error& cause) noexcept {
  while (!empty()) {
    call& c = *all_.begin();
    if (!c.decided) c.user->result = core::within(to_string(c.user->verb), cause);
    host_.end_elsewhere(remove(c));
  }
}

void call_book::repay(loan& l) {
  call* const c = std::exchange(l.lender, nullptr);
  core::unlink<loan>(l);
  if (c != nullptr && c->loans.empty() && c->decided) host_.end_elsewhere(remove(*c));
}

call* call_book::overdue(core::time_point now) noexcept {
  return !empty() && next_deadline() <= now ? &*all_.begin() : nullptr;
}

std::vector<const call*> call_book::oldest(std::size_t most) const {
  std::vector<const call*> calls;
  for (const call& c : all_) calls.push_back(&c);
  comm::keep_least(calls, most, &call::began);
  return calls;
}

std::vector<detail::plan_call*> call_book::take_all() {
  std::vector<detail::plan_call*> users;
  while (!empty()) users.push_back(&remove(*all_.begin()));
  return users;
}

detail::plan_call& call_book::remove(call& c) noexcept {
  // A cancellation on another thread may hold it a little longer.
  const std::shared_ptr<call> last = std::move(c.self);
  core::unlink<call>(c);
  static_cast<core::sorted_hook&>(c).unlink();
  return *std::exchange(c.user, nullptr);
}

}  // namespace convene::graphs
