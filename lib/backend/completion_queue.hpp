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

/// Where one rank's finished operations wait. A backend may hold it longer than the engine does.
struct completion_queue {
  std::mutex mutex;
  std::condition_variable filled;
  std::vector<std::shared_ptr<detail::backend_completion>> finished;
  std::atomic<bool> has_any{false};
  std::function<void()> waker;
  bool asleep = false;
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

  static const backend_completion& of(const backend::operation& op) noexcept {
    return *op.completion_;
  }

  /// Lets `op` and its copies finish this. Returns false if the copies from an earlier call have
  /// all been dropped, which has finished it.
  bool bind(backend::operation& op) {
    if (std::exchange(bound_, true)) return (op.completion_ = copies_.lock()) != nullptr;
    op.completion_ = {this, [self = shared_from_this()](backend_completion* /*same*/) mutable {
                        std::exchange(self, nullptr)->finish(nullptr);
                      }};
    copies_ = op.completion_;
    return true;
  }

  /// `outcome` is null if the backend has dropped the operation without finishing it.
  void finish(const error* outcome) {
    const std::lock_guard lock(queue_->mutex);
    if (std::exchange(finished_, true)) return;
    core::retry_allocation([&] {
      outcome_ =
          outcome != nullptr ? *outcome : error(errc::backend_failure, "it was never finished");
      queue_->finished.push_back(shared_from_this());
    });
    queue_->has_any.store(true, std::memory_order_release);
    queue_->filled.notify_all();
    if (std::exchange(queue_->asleep, false)) queue_->waker();
  }

  bool finished() const {
    const std::lock_guard lock(queue_->mutex);
    return finished_;
  }

  void wait() const {
    std::unique_lock lock(queue_->mutex);
    queue_->filled.wait(lock, [this] { return finished_; });
  }

  /// Valid once it has finished.
  const error& outcome() const noexcept { return outcome_; }

  backends::offloaded_op* owner;  ///< Guarded by the engine. Null once the owner has gone.
  const std::shared_ptr<const backends::preparation> prepared;

 private:
  const std::shared_ptr<backends::completion_queue> queue_;
  std::weak_ptr<backend_completion> copies_;
  bool bound_ = false;
  bool finished_ = false;  // Guarded by the queue's mutex.
  error outcome_;
};

}  // namespace convene::detail
