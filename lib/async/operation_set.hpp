#pragma once

#include <vector>

#include "async/operation.hpp"

namespace convene::async {

/// Lists a loop's operations by age and by deadline, under the loop's lock. It does not own them.
class operation_set {
 public:
  /// Most operations end before the next `schedule_new`, so sorting by deadline is put off until
  /// then, unless the timeout is short. The timeout counts from then, if that is before `began`.
  void add(operation& op, core::time_point began) noexcept {
    all_.push_back(op);
    op.began = began;
    const bool is_urgent = began != core::never && op.timeout < std::chrono::milliseconds(100);
    is_urgent ? schedule_first(op, began) : unscheduled_.push_back(op);
  }

  /// Sets the deadlines of a bounded number of new operations. Returns true if all now have one.
  bool schedule_new(core::time_point now) noexcept;

  /// Replaces the deadline of `op`, and drops its soft timeout. `never` means no deadline.
  void set_deadline(operation& op, core::time_point deadline) noexcept;

  /// Returns the earliest deadline or soft timeout of the scheduled operations.
  core::time_point next_due() const noexcept {
    return by_due_.empty() ? core::never : by_due_.begin()->due;
  }

  /// Calls `cancel` or `on_soft_timeout` on a bounded number of the operations that are due.
  void expire(core::time_point now);

  bool empty() const noexcept { return all_.empty(); }
  operation& oldest() noexcept { return all_.front(); }
  operation& newest() noexcept { return all_.back(); }

  /// Visits every operation, oldest first. `visit` may destroy only the operation that it is given.
  template <class Visit>
  void for_each(Visit visit) {
    for (auto it = all_.begin(); it != all_.end();) visit(*it++);
  }

  /// Appends the records of up to `most` operations, oldest first. The caller sets their `elapsed`.
  void list(std::vector<operation_record>& records, std::size_t most, core::time_point now);

 private:
  void schedule_first(operation& op, core::time_point now) noexcept;
  void schedule(operation& op, core::time_point due) noexcept;

  core::list<operation, in_set> all_;
  core::list<operation, in_unscheduled> unscheduled_;
  core::sorted<operation> by_due_;
};

}  // namespace convene::async
