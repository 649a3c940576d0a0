#include "core/spin_policy.hpp"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace convene::core {
namespace {

using namespace std::chrono_literals;

// A peer that is running answers within this, so a system call would only add latency.
constexpr std::chrono::nanoseconds quick_answer = 4us;
// A yield that lasts between these two has run another rank, which can use every idle moment.
constexpr auto shortest_switch = 1500ns;
constexpr auto longest_switch = 50us;
// A yield that lasts this long is slow: it has run a thread that keeps the core for its quantum.
constexpr auto scheduler_quantum = 600us;
// Pauses grow quickly, since each retry may cost a quantum: in the end about 1% of the time.
constexpr std::chrono::nanoseconds first_pause = 16ms;
constexpr std::chrono::nanoseconds longest_pause = 256ms;
// This many quick context switches between two slow yields mean that ranks share the core.
constexpr unsigned switches_of_ranks = 4;
// A spin that ends in sleep wastes about four times what an answered one saves. While yields are
// paused and `debt_` is at its limit, waits sleep early. One in `waits_per_trial` still spins, to
// find out whether the peer still needs this very core in order to answer.
constexpr unsigned cost_of_futile_spin = 4;
constexpr unsigned debt_limit = 3 * cost_of_futile_spin;
constexpr unsigned waits_per_trial = 64;

}  // namespace

spin_policy::step spin_policy::next(time_point since, time_point now) noexcept {
  if (since != wait_began_) begin_wait(since);
  const auto age = now - since;
  const bool may_yield = now >= yields_resume_;
  const bool worth_spinning = may_yield || debt_ < debt_limit || sleeps_ % waits_per_trial == 0;
  outlasted_fresh_ = age >= quick_answer;
  fresh_for_ = crowded_ && may_yield ? 0ns : std::min(quick_answer, limit_);
  if (age >= (worth_spinning ? limit_ : fresh_for_)) return last_step_ = step::sleep;
  return last_step_ = may_yield && age >= fresh_for_ ? step::yield : step::poll;
}

void spin_policy::begin_wait(time_point since) noexcept {
  wait_began_ = since;
  if (last_step_ == step::sleep) {
    ++sleeps_;
    debt_ = std::min(debt_ + cost_of_futile_spin, debt_limit + cost_of_futile_spin - 1);
  } else if (outlasted_fresh_ && debt_ > 0) {
    --debt_;
  }
}

void spin_policy::yield(time_point now) noexcept {
  if (now < yields_resume_) return;
  sched_yield();
  note_yield(now, clock::now());
}

void spin_policy::note_yield(time_point left, time_point back) noexcept {
  const auto away = back - left;
  crowded_ = away > shortest_switch && away < longest_switch;
  if (away < scheduler_quantum) {
    if (away > shortest_switch) ++switches_;
    return;
  }
  // A slow yield after many quick ones, or long after the last slow one, is noise: do not pause.
  if (std::exchange(switches_, 0) >= switches_of_ranks || left - yields_resume_ > 4 * away)
    next_pause_ = 0ns;
  yields_resume_ = back + next_pause_;
  next_pause_ = std::clamp(4 * next_pause_, first_pause, longest_pause);
}

}  // namespace convene::core
