#pragma once

#include <functional>
#include <string_view>

#include "comm/engine.hpp"

namespace convene::comm {

/// One call of a user's function. It is queued with the engine's handlers, to run outside the lock.
class upcall final : public detail::completion {
 public:
  /// `work` is skipped if the operation's `pending` has been dropped; `cancellation` may be null.
  /// `resume` then runs as an entry, with `cancelled` if `work` was skipped, or an error that
  /// mentions `name` if it threw. Neither runs once the engine has failed.
  upcall(engine& owner, std::shared_ptr<detail::cancel_state> cancellation, std::string_view name,
         std::function<void()> work, std::function<void(const error&)> resume) noexcept
      : engine_(owner),
        cancellation_(std::move(cancellation)),
        name_(name),
        work_(std::move(work)),
        resume_(std::move(resume)) {}

  void complete() override {
    run();
    engine_.end_upcall([self = std::unique_ptr<upcall>(this)] { self->resume_(self->result); });
  }

  void destroy() noexcept override { delete this; }

 private:
  void run() {
    std::unique_lock<std::recursive_mutex> lock;
    if (cancellation_) lock = std::unique_lock(cancellation_->upcall_mutex);
    try {
      if ((!cancellation_ || !cancellation_->dropped) && !engine_.has_failed()) return work_();
      result = error(errc::cancelled);
    } catch (...) {
      result = core::thrown_by(name_);
    }
  }

  engine& engine_;
  std::shared_ptr<detail::cancel_state> cancellation_;
  std::string_view name_;
  std::function<void()> work_;
  std::function<void(const error&)> resume_;
};

}  // namespace convene::comm
