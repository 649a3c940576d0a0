#pragma once

#include <chrono>

#include "core/clock.hpp"

namespace convene::core {

/// How a thread passes the time until its next event: it polls, yields its core, or sleeps.
///
/// A yield is the quickest way to let another rank on this core answer. But it hands a thread that
/// computes a whole quantum, a thousand times the length of a small operation. So the policy
/// times its yields, and does without them for a while when they keep being slow.
class spin_policy {
 public:
  enum class step { poll, yield, sleep };

  /// A wait polls for at most `limit`.
  explicit spin_policy(std::chrono::nanoseconds limit = {}) noexcept : limit_(limit) {}

  /// Whether a wait of this age is worth polling again without asking `next`.
  bool is_fresh(std::chrono::nanoseconds age) const noexcept { return age < fresh_for_; }

  /// For a wait that began at `since`, whose last poll has found nothing.
  step next(time_point since, time_point now) noexcept;

  /// Yields, unless that has been slow of late.
  void yield(time_point now) noexcept;

  /// What `yield` learns from: the thread was off its core between these two.
  void note_yield(time_point left, time_point back) noexcept;

 private:
  void begin_wait(time_point since) noexcept;

  std::chrono::nanoseconds limit_;
  std::chrono::nanoseconds fresh_for_{};
  bool crowded_ = false;  // Another rank seems to share this core.

  time_point yields_resume_;  // The end of the last slow yield, or of the pause that followed it.
  std::chrono::nanoseconds next_pause_{};
  unsigned switches_ = 0;  // Context switches since that yield.

  // The current wait, and how those before it have ended.
  time_point wait_began_;
  step last_step_ = step::poll;
  bool outlasted_fresh_ = false;
  unsigned sleeps_ = 0;
  unsigned debt_ = 0;
};

}  // namespace convene::core
