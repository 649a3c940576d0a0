#pragma once

// Carries completions from a backend, on any thread, to the engine.

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <convene/backend.hpp>

#include "core/memory.hpp"

namespace convene::backends {

struct offloaded_op;
struct preparation;

/// The operations that a backend has finished and the dispatcher has yet to collect. It is shared,
/// since a backend may keep an operation for longer than the engine lives.
struct completion_queue {
  std::mutex mutex;
  std::condition_variable filled;
  std::vector<std::shared_ptr<detail::backend_completion>> finished;
  std::vector<std::shared_ptr<detail::backend_completion>> granted;  ///< Turns that may begin.
  std::atomic<bool> has_any{false};  ///< Lets the dispatcher poll without the mutex.
  std::function<void()> waker;
  bool asleep = false;  ///< Whether the next completion has to call `waker`.
};

}  // namespace convene::backends

namespace convene::detail {

/// The completion state of an operation that a backend has been given.
class backend_completion : public std::enable_shared_from_this<backend_completion> {
 public:
  backend_completion(std::shared_ptr<backends::completion_queue> queue,
                     backends::offloaded_op& work,
                     std::shared_ptr<const backends::preparation> extra) noexcept
      : owner(&work), prepared(std::move(extra)), queue_(std::move(queue)) {}

  static backend_completion& of(const backend::operation& op) noexcept { return *op.completion_; }

  /// Points `op` at this completion. The operation fails if the backend drops every copy of `op`
  /// without finishing it. A second call, for `cancel`, returns false if no copy is left.
  bool bind(backend::operation& op) {
    if (std::exchange(bound_, true)) return (op.completion_ = copies_.lock()) != nullptr;
    op.completion_ = {this, [self = shared_from_this()](backend_completion* /*same*/) mutable {
                        std::exchange(self, nullptr)->finish(nullptr);
                      }};
    copies_ = op.completion_;
    return true;
  }

  /// Any thread may call this, and only the first call counts. `outcome` is null if the backend has
  /// dropped the operation without finishing it.
  void finish(const error* outcome) {
    const std::lock_guard lock(queue_->mutex);
    if (std::exchange(finished_, true)) return;
    core::retry_allocation([&] {
      outcome_ =
          outcome != nullptr ? *outcome : error(errc::backend_failure, "it was never finished");
      queue_->finished.push_back(shared_from_this());
    });
    queue_->filled.notify_all();
    wake_dispatcher();
  }

  /// As `backends::report_granted`.
  void grant() {
    const std::lock_guard lock(queue_->mutex);
    core::retry_allocation([&] { queue_->granted.push_back(shared_from_this()); });
    wake_dispatcher();
  }

  bool finished() const {
    const std::lock_guard lock(queue_->mutex);
    return finished_;
  }

  void wait() const {
    std::unique_lock lock(queue_->mutex);
    queue_->filled.wait(lock, [this] { return finished_; });
  }

  /// Valid once `finished` is true.
  const error& outcome() const noexcept { return outcome_; }

  backends::offloaded_op* owner;  ///< Guarded by the engine's lock. Null once it is destroyed.
  const std::shared_ptr<const backends::preparation> prepared;

 private:
  void wake_dispatcher() {
    queue_->has_any.store(true, std::memory_order_release);
    if (std::exchange(queue_->asleep, false)) queue_->waker();
  }

  const std::shared_ptr<backends::completion_queue> queue_;
  std::weak_ptr<backend_completion> copies_;  // Expires with the last copy of the operation.
  bool bound_ = false;
  bool finished_ = false;  // Guarded by the queue's mutex.
  error outcome_;
};

}  // namespace convene::detail
