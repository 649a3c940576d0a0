#pragma once

#include <chrono>

#include "core/clock.hpp"

namespace convene::core {

/// Decides whether a poller that has found no work polls again, yields its core, or sleeps. A
/// *wait* is the time since the poller last made progress.
///
/// A yield is the quickest way to let another rank on this core answer. But if a compute-bound
/// thread gets the core instead, it keeps it for a whole quantum, a thousand times the length of a
/// small operation. So the policy times its yields, and pauses them while they keep being slow.
class spin_policy {
 public:
  enum class step { poll, yield, sleep };

  /// A wait polls for at most `limit`.
  explicit spin_policy(std::chrono::nanoseconds limit = {}) noexcept : limit_(limit) {}

  /// Whether a wait of this age is so new that the caller can poll again without asking `next`.
  bool is_fresh(std::chrono::nanoseconds age) const noexcept { return age < fresh_for_; }

  /// Returns what to do after an empty poll. A new value of `since` begins a new wait.
  step next(time_point since, time_point now) noexcept;

  /// Yields and times the yield, unless yields are paused.
  void yield(time_point now) noexcept;

  /// Records a yield that lasted from `left` to `back`. It is public for the tests.
  void note_yield(time_point left, time_point back) noexcept;

 private:
  void begin_wait(time_point since) noexcept;

  std::chrono::nanoseconds limit_;
  std::chrono::nanoseconds fresh_for_{};
  bool crowded_ = false;  // The last yield seems to have run another rank, so yield at once.

  time_point yields_resume_;  // The end of the last slow yield, or of the pause that followed it.
  std::chrono::nanoseconds next_pause_{};  // How long yields will pause after the next slow one.
  unsigned switches_ = 0;                  // Quick context switches since the last slow yield.

  // The current wait, and how those before it have ended.
  time_point wait_began_;
  step last_step_ = step::poll;
  bool outlasted_fresh_ = false;  // The wait lasted at least `quick_answer`.
  unsigned sleeps_ = 0;           // How many waits have ended in sleep.
  unsigned debt_ = 0;  // Rises when a spin ends in sleep, and falls when a long one is answered.
};

}  // namespace convene::core
