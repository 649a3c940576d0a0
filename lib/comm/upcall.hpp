#pragma once

#include <functional>
#include <string_view>

#include "comm/engine.hpp"

namespace convene::comm {

/// A call of a user's function, queued among the engine's handlers so that it runs outside the
/// lock.
class upcall final : public detail::completion {
 public:
  /// `work` is skipped if the `pending` of `cancellation`, which may be null, has been dropped.
  /// Afterwards `resume` runs as an entry, with the error of what `work` threw, under `name`.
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
