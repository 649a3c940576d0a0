#pragma once

#include <algorithm>
#include <chrono>
#include <ratio>
#include <type_traits>

namespace convene {

/// A timeout that never expires.
inline constexpr std::chrono::nanoseconds forever = std::chrono::nanoseconds::max();

/// Nanoseconds that any `std::chrono::duration` converts to without overflow. One that is too long
/// to count, such as `seconds::max()` or infinity, becomes `forever`. NaN becomes zero.
class saturating_duration : public std::chrono::nanoseconds {
 public:
  constexpr saturating_duration() noexcept : std::chrono::nanoseconds(0) {}

  template <class Rep, class Period>
  constexpr saturating_duration(const std::chrono::duration<Rep, Period>& length) noexcept
      : std::chrono::nanoseconds(saturate(length)) {}

 private:
  template <class Rep, class Period>
  static constexpr rep saturate(const std::chrono::duration<Rep, Period>& length) noexcept {
    using ratio = std::ratio_divide<Period, std::nano>;
    if constexpr (std::is_integral_v<Rep> && ratio::den == 1) {
      rep product = 0;
      if (!__builtin_mul_overflow(length.count(), ratio::num, &product)) return product;
      return length.count() > 0 ? max().count() : min().count();
    } else {
      const long double exact = static_cast<long double>(length.count()) * ratio::num / ratio::den;
      constexpr auto limit = static_cast<long double>(max().count());
      if (exact >= limit) return max().count();
      if (exact > -limit) return static_cast<rep>(exact);
      return exact < 0 ? min().count() : 0;  // NaN has failed every comparison, and gives 0.
    }
  }
};

namespace detail {

/// `timeout`, or the time from `now` until `deadline` if that is shorter.
constexpr std::chrono::nanoseconds limited_by(std::chrono::steady_clock::time_point deadline,
                                              std::chrono::nanoseconds timeout,
                                              std::chrono::steady_clock::time_point now) noexcept {
  if (deadline == std::chrono::steady_clock::time_point::max()) return timeout;
  return std::min<std::chrono::nanoseconds>(timeout, std::max(deadline, now) - now);
}

}  // namespace detail
}  // namespace convene
