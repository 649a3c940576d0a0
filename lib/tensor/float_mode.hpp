#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace convene::kernels {

/// A scope in which this thread's arithmetic is IEEE's default: it rounds to nearest, keeps
/// subnormals, and traps on nothing. A rank's own code may have chosen otherwise, as `-ffast-math`
/// and PyTorch's `set_flush_denormal` do, and its results would then differ from the other ranks'.
class default_float_mode {
 public:
  default_float_mode() noexcept : saved_(read()) {
    if (!is_default(saved_)) write(standard);
    asm volatile("" ::: "memory");  // The compiler must not load an element before this.
  }
  default_float_mode(const default_float_mode&) = delete;
  default_float_mode& operator=(const default_float_mode&) = delete;
  ~default_float_mode() {
    asm volatile("" ::: "memory");
    if (!is_default(saved_)) write(saved_);
  }

 private:
#ifdef __x86_64__
  using mode = unsigned;
  static constexpr mode standard = 0x1F80;  // MXCSR with every exception masked.
  static constexpr mode sticky_flags = 0x3F;
  static mode read() noexcept { return _mm_getcsr(); }
  static void write(mode wanted) noexcept { _mm_setcsr(wanted); }
  static bool is_default(mode m) noexcept { return (m & ~sticky_flags) == standard; }
#elif defined(__aarch64__)
  using mode = std::uint64_t;
  static constexpr mode standard = 0;
  static mode read() noexcept {
    mode found = 0;
    asm volatile("mrs %0, fpcr" : "=r"(found));
    return found;
  }
  static void write(mode wanted) noexcept { asm volatile("msr fpcr, %0" : : "r"(wanted)); }
  static bool is_default(mode m) noexcept { return m == standard; }
#else
  using mode = int;
  static constexpr mode standard = FE_TONEAREST;
  static mode read() noexcept { return std::fegetround(); }
  static void write(mode wanted) noexcept { std::fesetround(wanted); }
  static bool is_default(mode m) noexcept { return m == standard; }
#endif

  const mode saved_;
};

}  // namespace convene::kernels
