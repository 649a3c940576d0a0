#pragma once

// The way back from a backend, on any thread, to the engine.

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <convene/backend.hpp>

#include "core/memory.hpp"

namespace convene::backends {

struct assignment;
struct preparation;

/// Where one rank's finished operations wait. A backend may hold it longer than the engine does.
struct tray {
  std::mutex mutex;
  std::condition_variable filled;
  std::vector<std::shared_ptr<detail::handover>> finished;
  std::atomic<bool> has_any{false};
  std::function<void()> waker;
  bool asleep = false;
};

}  // namespace convene::backends

namespace convene::detail {

/// An operation that a backend has been given.
class handover : public std::enable_shared_from_this<handover> {
 public:
  handover(std::shared_ptr<backends::tray> tray, backends::assignment& work,
           std::shared_ptr<const backends::preparation> extra) noexcept
      : owner(&work), prepared(std::move(extra)), tray_(std::move(tray)) {}

  static const handover& of(const backend::operation& op) noexcept { return *op.handover_; }

  /// Lets `op` and its copies finish this. Returns false if those of an earlier call are all gone,
  /// and so have finished it.
  bool entrust(backend::operation& op) {
    if (std::exchange(entrusted_, true)) return (op.handover_ = copies_.lock()) != nullptr;
    op.handover_ = {this, [self = shared_from_this()](handover* /*same*/) mutable {
                      std::exchange(self, nullptr)->finish(nullptr);
                    }};
    copies_ = op.handover_;
    return true;
  }

  /// `outcome` is null if the backend has dropped it.
  void finish(const error* outcome) {
    const std::lock_guard lock(tray_->mutex);
    if (std::exchange(finished_, true)) return;
    core::retry_allocation([&] {
      outcome_ =
          outcome != nullptr ? *outcome : error(errc::backend_failure, "it was never finished");
      tray_->finished.push_back(shared_from_this());
    });
    tray_->has_any.store(true, std::memory_order_release);
    tray_->filled.notify_all();
    if (std::exchange(tray_->asleep, false)) tray_->waker();
  }

  bool finished() const {
    const std::lock_guard lock(tray_->mutex);
    return finished_;
  }

  void wait() const {
    std::unique_lock lock(tray_->mutex);
    tray_->filled.wait(lock, [this] { return finished_; });
  }

  /// Once it has finished.
  const error& outcome() const noexcept { return outcome_; }

  backends::assignment* owner;  ///< Guarded by the engine. Null once that has gone.
  const std::shared_ptr<const backends::preparation> prepared;

 private:
  const std::shared_ptr<backends::tray> tray_;
  std::weak_ptr<handover> copies_;
  bool entrusted_ = false;
  bool finished_ = false;  // Guarded by the tray.
  error outcome_;
};

}  // namespace convene::detail
