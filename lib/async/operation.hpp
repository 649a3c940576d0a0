#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <convene/duration.hpp>
#include <convene/observer.hpp>

#include "core/clock.hpp"
#include "core/failure.hpp"
#include "core/list.hpp"

namespace convene::async {
class operation;
}

namespace convene::detail {

/// Shared by a cancellation slot and its operation, so that the slot can be signalled safely before
/// the operation has begun or after it has ended.
struct cancel_state {
  // Guarded by the loop's lock.
  async::operation* target = nullptr;  ///< Null unless the operation exists.
  bool cancelled = false;              ///< The slot has been signalled.

  /// If set, called outside the loop's lock by the thread that drops the operation's `pending`.
  std::function<void()> on_drop;

  /// Held during an upcall, so that dropping the `pending`, which may destroy the user's function,
  /// waits for the upcall. It guards `dropped`, after which no upcall runs.
  std::recursive_mutex upcall_mutex;
  bool dropped = false;
};

}  // namespace convene::detail

namespace convene::async {

struct in_set;
struct in_unscheduled;

enum class cancel_reason {
  requested,  ///< Its cancellation slot has been signalled.
  dropped,    ///< Its `pending` is being dropped: its buffers must be free when `cancel` returns.
  timed_out,  ///< Its deadline has passed.
  stopped,    ///< The executor's context is being destroyed: `cancel` must destroy the operation.
};

/// What an `operation_set` keeps in each of its operations. Only the set changes it.
struct set_entry : core::hook<in_set>, core::hook<in_unscheduled>, core::sorted_hook {
  friend bool operator<(const set_entry& a, const set_entry& b) noexcept { return a.due < b.due; }

  core::time_point began = core::never;
  core::time_point deadline = core::never;
  core::time_point due = core::never;  ///< Its next soft timeout, or else its deadline.
};

/// The base of all that a user can wait for: on a communicator, a mutex, a barrier or a plan.
///
/// A derived class must override `cancel`, and may override the other virtual functions. An
/// operation adds itself to the loop's `operations`, and leaves them when it is destroyed. Every
/// function runs under the loop's lock, and so may use the state that the lock guards.
class operation : public set_entry {
 public:
  operation(const operation&) = delete;
  operation& operator=(const operation&) = delete;
  virtual ~operation() {
    if (cancellation) cancellation->target = nullptr;
  }

  /// Called, perhaps more than once, to end the operation early. It may complete the call and
  /// destroy the operation at once or, if `reason` allows, leave that until later.
  virtual void cancel(cancel_reason reason) = 0;

  /// How long until `on_soft_timeout` is called, in an entry, if that is before the deadline. It is
  /// asked at the operation's start, and again after each such call.
  virtual std::chrono::nanoseconds soft_timeout() const noexcept { return forever; }
  virtual void on_soft_timeout() {}  ///< It must not destroy the operation.

  /// Returns the record for `pending_operations`, or nothing if the operation is not to be listed.
  virtual std::optional<operation_record> describe() const { return std::nullopt; }

  /// Returns the ranks that it is waiting for, in order, for that record and for a timeout's error.
  virtual std::vector<int> waiting_for() { return {}; }

  const std::chrono::nanoseconds timeout;
  const std::shared_ptr<detail::cancel_state> cancellation;  ///< Null if it has no slot.

 protected:
  operation(std::chrono::nanoseconds limit, std::shared_ptr<detail::cancel_state>&& link) noexcept
      : timeout(std::max(limit, std::chrono::nanoseconds(0))), cancellation(std::move(link)) {
    if (cancellation) cancellation->target = this;
  }

  /// Returns the start of the message of a `timed_out` error.
  std::string timeout_text() const { return "timed out after " + core::name_duration(timeout); }
};

}  // namespace convene::async
