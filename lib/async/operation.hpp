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

/// Lets a cancellation slot reach its operation, which may have ended or have yet to begin.
struct cancel_state {
  // Guarded by the loop's lock.
  async::operation* target = nullptr;
  bool cancelled = false;

  /// If set, the thread that drops the operation's `pending` calls it, outside the loop's lock.
  std::function<void()> on_drop;

  /// Held during an upcall, since dropping the `pending` may destroy the user's function.
  std::recursive_mutex upcall_mutex;
  bool dropped = false;
};

}  // namespace convene::detail

namespace convene::async {

struct in_set;
struct in_unscheduled;

enum class cancel_reason {
  requested,  ///< By its cancellation slot.
  dropped,    ///< Its `pending` is being dropped: its buffers must be free when `cancel` returns.
  timed_out,
  stopped,  ///< The executor's context is being destroyed: `cancel` must end it.
};

/// What an `operation_set` keeps in each of its operations. Only the set changes it.
struct set_entry : core::hook<in_set>, core::hook<in_unscheduled>, core::sorted_hook {
  friend bool operator<(const set_entry& a, const set_entry& b) noexcept { return a.due < b.due; }

  core::time_point began = core::never;
  core::time_point deadline = core::never;
  core::time_point due = core::never;  ///< Of its soft timeout, and after that the deadline.
};

/// The base of everything that a user can wait for: on a communicator, a mutex, a barrier or a
/// plan. It leaves its set when it is destroyed. All its functions run under the lock of its loop.
class operation : public set_entry {
 public:
  operation(const operation&) = delete;
  operation& operator=(const operation&) = delete;
  virtual ~operation() {
    if (cancellation) cancellation->target = nullptr;
  }

  /// Asks the operation to end early. It may end later, or have been destroyed on return.
  virtual void cancel(cancel_reason reason) = 0;

  /// How long after its start to call `on_soft_timeout`, if that comes before its deadline.
  virtual std::chrono::nanoseconds soft_timeout() const noexcept { return forever; }
  virtual void on_soft_timeout() {}

  /// The record for `pending_operations`, or nothing if it is not to be listed.
  virtual std::optional<operation_record> describe() const { return std::nullopt; }

  /// The ranks that a timeout would name now, in order.
  virtual std::vector<int> waiting_for() { return {}; }

  const std::chrono::nanoseconds timeout;
  const std::shared_ptr<detail::cancel_state> cancellation;  ///< Null if it has no slot.

 protected:
  operation(std::chrono::nanoseconds limit, std::shared_ptr<detail::cancel_state>&& link) noexcept
      : timeout(std::max(limit, std::chrono::nanoseconds(0))), cancellation(std::move(link)) {
    if (cancellation) cancellation->target = this;
  }

  /// How the message of its timeout begins.
  std::string timeout_text() const { return "timed out after " + core::name_duration(timeout); }
};

}  // namespace convene::async
