#include "async/operation_set.hpp"

#include <algorithm>

namespace convene::async {
namespace {

// Each limit is about one time slice's work. The next slice continues.
constexpr int scheduled_at_once = 512;
constexpr int expired_at_once = 128;

}  // namespace

bool operation_set::schedule_new(core::time_point now) noexcept {
  for (int count = 0; count < scheduled_at_once && !unscheduled_.empty(); ++count)
    schedule_first(unscheduled_.front(), now);
  return unscheduled_.empty();
}

void operation_set::schedule_first(operation& op, core::time_point now) noexcept {
  core::unlink<in_unscheduled>(op);
  op.began = std::min(op.began, now);
  op.deadline = core::after(op.began, op.timeout);
  schedule(op, std::min(op.deadline, core::after(op.began, op.soft_timeout())));
}

void operation_set::set_deadline(operation& op, core::time_point deadline) noexcept {
  op.began = std::min(op.began, core::clock::now());
  core::unlink<in_unscheduled>(op);
  op.deadline = deadline;
  schedule(op, deadline);
}

void operation_set::schedule(operation& op, core::time_point due) noexcept {
  static_cast<core::sorted_hook&>(op).unlink();
  op.due = due;
  if (due != core::never) by_due_.insert(by_due_.end(), op);
}

void operation_set::expire(core::time_point now) {
  for (int count = 0; count < expired_at_once && next_due() <= now; ++count) {
    operation& op = *by_due_.begin();
    if (op.due < op.deadline) {
      op.on_soft_timeout();
      schedule(op, std::min(op.deadline, core::after(now, op.soft_timeout())));
    } else {
      schedule(op, core::never);
      op.cancel(cancel_reason::timed_out);
    }
  }
}

void operation_set::list(std::vector<operation_record>& records, std::size_t most,
                         core::time_point now) {
  while (!schedule_new(now)) continue;
  for (auto op = all_.begin(); op != all_.end() && most > 0; ++op) {
    std::optional<operation_record> record = op->describe();
    if (!record) continue;
    // The record of an observed operation has the time of its initiation, which is more exact.
    if (record->serial == 0) record->started = op->began;
    record->waiting_for = op->waiting_for();
    records.push_back(std::move(*record));
    --most;
  }
}

}  // namespace convene::async
