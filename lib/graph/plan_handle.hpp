#pragma once

#include <memory>

#include <convene/plan.hpp>

#include "graph/runner.hpp"

namespace convene::detail {

/// What the copies of a `plan` share. The runner outlives this while any operation remains.
class plan_handle {
 public:
  explicit plan_handle(graphs::compiled_plan&& made)
      : runner(graphs::runner::create(std::move(made))) {}
  plan_handle(const plan_handle&) = delete;
  plan_handle& operator=(const plan_handle&) = delete;
  ~plan_handle() { runner->release(); }

  static plan make_plan(graphs::compiled_plan&& made) {
    plan p;
    p.handle_ = std::make_shared<plan_handle>(std::move(made));
    return p;
  }

  /// Returns null for an empty handle.
  static const graphs::runner* runner_of(const plan& p) noexcept {
    return p ? p.handle_->runner.get() : nullptr;
  }

  const std::shared_ptr<graphs::runner> runner;
};

}  // namespace convene::detail
