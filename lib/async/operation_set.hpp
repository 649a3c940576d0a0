#pragma once

#include <vector>

#include "async/operation.hpp"

namespace convene::async {

/// The operations of one loop, by age and by deadline. It is not thread-safe.
class operation_set {
 public:
  /// Most operations end before the next `schedule_new`, so only one with a short timeout is sorted
  /// by its deadline now. If `began` is `never`, its clock does not start until then either.
  void add(operation& op, core::time_point began) noexcept {
    all_.push_back(op);
    op.began = began;
    const bool is_urgent = began != core::never && op.timeout < std::chrono::milliseconds(100);
    is_urgent ? schedule_first(op, began) : unscheduled_.push_back(op);
  }

  /// Sets the deadlines of a bounded number of new operations. Returns whether none is left.
  bool schedule_new(core::time_point now) noexcept;

  /// Replaces the deadline of `op`, and drops its soft timeout. `never` means no deadline.
  void set_deadline(operation& op, core::time_point deadline) noexcept;

  /// When `expire` next has something to do.
  core::time_point next_due() const noexcept {
    return by_due_.empty() ? core::never : by_due_.begin()->due;
  }

  /// Cancels a bounded number of overdue operations, each once, and reports soft timeouts.
  void expire(core::time_point now);

  bool empty() const noexcept { return all_.empty(); }
  operation& oldest() noexcept { return all_.front(); }
  operation& newest() noexcept { return all_.back(); }

  /// Visits them all, oldest first. `visit` may destroy the operation that it is given, but no
  /// other.
  template <class Visit>
  void for_each(Visit visit) {
    for (auto it = all_.begin(); it != all_.end();) visit(*it++);
  }

  /// Appends the records of the `most` oldest operations that have one, all but their `elapsed`.
  void list(std::vector<operation_record>& records, std::size_t most, core::time_point now);

 private:
  void schedule_first(operation& op, core::time_point now) noexcept;
  void schedule(operation& op, core::time_point due) noexcept;

  core::list<operation, in_set> all_;
  core::list<operation, in_unscheduled> unscheduled_;
  core::sorted<operation> by_due_;
};

}  // namespace convene::async
