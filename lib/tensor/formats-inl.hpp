// Formats: how each dtype is loaded into vector lanes and stored again. A format has a `lane` type,
// an element `size` in bytes, `load` and `store`. Compiled once for each instruction set, hence
// Highway's toggling guard.

#if defined(CONVENE_TENSOR_FORMATS_INL_HPP) == defined(HWY_TARGET_TOGGLE)
#ifdef CONVENE_TENSOR_FORMATS_INL_HPP
#undef CONVENE_TENSOR_FORMATS_INL_HPP
#else
#define CONVENE_TENSOR_FORMATS_INL_HPP
#endif

#include <cstddef>
#include <cstdint>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace convene::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
struct plain {
  using lane = T;
  static constexpr std::size_t size = sizeof(T);

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::LoadU(d, reinterpret_cast<const T*>(from));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    hn::StoreU(v, d, reinterpret_cast<T*>(to));
  }
};

/// Any byte but 0 is loaded as 1, so that bitwise operations are logical ones.
struct truth : plain<std::uint8_t> {
  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::Min(plain::load(d, from), hn::Set(d, 1));
  }
};

/// The bits of a narrow type, each in the low end of a 32-bit lane.
template <class Narrow>
struct low_bits {
  using lane = std::uint32_t;
  static constexpr std::size_t size = sizeof(Narrow);

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::PromoteTo(d, plain<Narrow>::load(hn::Rebind<Narrow, D>(), from));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    const hn::Rebind<Narrow, D> narrow;
    const auto low = hn::And(v, hn::Set(d, hwy::LimitsMax<Narrow>()));
    plain<Narrow>::store(narrow, hn::DemoteTo(narrow, hn::BitCast(hn::RebindToSigned<D>(), low)),
                         to);
  }
};

/// The format for products of bytes, since there is no vector multiplication of bytes.
using widened_byte = low_bits<std::uint8_t>;

/// Rounds to nearest even by hand, since Highway's own conversion to bfloat16 truncates.
struct bfloat16 {
  using lane = float;
  static constexpr std::size_t size = 2;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    const hn::RebindToUnsigned<D> du;
    return hn::BitCast(d, hn::ShiftLeft<16>(low_bits<std::uint16_t>::load(du, from)));
  }

  /// A NaN in `v` must be the default one, which rounding cannot carry into infinity.
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    const hn::RebindToUnsigned<D> du;
    low_bits<std::uint16_t>::store(du, hn::ShiftRight<16>(round(d, v)), to);
  }

  /// Rounds to nearest even. The bfloat16 is in the high half of each lane.
  template <class D>
  static HWY_INLINE auto round(D /*d*/, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = hn::BitCast(du, v);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    return hn::Add(hn::Add(bits, hn::Set(du, 0x7FFF)), odd);
  }
};

/// Loads and stores a pair of vectors, each from its own half of the memory.
template <class Format>
struct halves {
  template <bool Second, class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return Format::load(d, from + (Second ? hn::Lanes(d) * Format::size : 0));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> first, hn::Vec<D> second, std::byte* to) {
    Format::store(d, first, to);
    Format::store(d, second, to + hn::Lanes(d) * Format::size);
  }
};

/// As `halves`, for bfloat16. One vector has the even elements and one the odd, to avoid shuffles.
struct alternating {
  template <bool Second, class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    const hn::RebindToUnsigned<D> du;
    const auto both = plain<std::uint32_t>::load(du, from);
    return hn::BitCast(d, Second ? hn::And(both, hn::Set(du, high)) : hn::ShiftLeft<16>(both));
  }

  /// Rounds both vectors at once, in 16-bit lanes, and makes every NaN the default one. A NaN must
  /// show in its high half, as do all that come from bfloat16 or from arithmetic.
  template <class D>
  static HWY_INLINE void store(D /*d*/, hn::Vec<D> first, hn::Vec<D> second, std::byte* to) {
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<std::int16_t, D> d16;
    const auto even = hn::BitCast(du, first);
    const auto odd = hn::BitCast(du, second);
    const auto kept = hn::BitCast(d16, hn::OrAnd(hn::ShiftRight<16>(even), odd, hn::Set(du, high)));
    const auto cut = hn::BitCast(d16, hn::OrAnd(hn::ShiftLeft<16>(odd), even, hn::Set(du, ~high)));
    // It rounds up if what is cut is over a half, or is a half and what is kept is odd.
    const hn::RebindToUnsigned<decltype(d16)> du16;
    const auto biased = hn::BitCast(du16, hn::OrAnd(cut, kept, hn::Set(d16, 1)));
    const auto up = hn::ShiftRight<15>(hn::SaturatedSub(biased, hn::Set(du16, 1)));
    const auto is_nan = hn::Gt(hn::And(kept, hn::Set(d16, 0x7FFF)), hn::Set(d16, 0x7F80));
    const auto rounded = hn::Add(kept, hn::BitCast(d16, up));
    plain<std::int16_t>::store(d16, hn::IfThenElse(is_nan, hn::Set(d16, 0x7FC0), rounded), to);
  }

 private:
  static constexpr std::uint32_t high = 0xFFFF'0000;
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

struct float16 {
  using lane = float;
  static constexpr std::size_t size = 2;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::PromoteTo(d, plain<hwy::float16_t>::load(hn::Rebind<hwy::float16_t, D>(), from));
  }

  template <class D>
  static HWY_INLINE void store(D /*d*/, hn::Vec<D> v, std::byte* to) {
    const hn::Rebind<hwy::float16_t, D> narrow;
    plain<hwy::float16_t>::store(narrow, hn::DemoteTo(narrow, v), to);
  }
};

#else

/// Converts by hand, since without F16C Highway's conversions truncate and lose infinities and NaN.
struct float16 {
  using lane = float;
  static constexpr std::size_t size = 2;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    const hn::RebindToUnsigned<D> du;
    const hn::RebindToSigned<D> di;
    const auto bits = low_bits<std::uint16_t>::load(du, from);
    const auto magnitude = hn::And(bits, hn::Set(du, 0x7FFF));
    const auto shifted = hn::ShiftLeft<13>(magnitude);
    const auto normal = hn::Add(shifted, hn::Set(du, exponent_shift));
    const auto special = hn::Or(shifted, hn::Set(du, 0x7F80'0000));
    const auto subnormal = hn::BitCast(
        du, hn::Mul(hn::ConvertTo(d, hn::BitCast(di, magnitude)), hn::Set(d, 0x1p-24F)));
    auto wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(du, infinity)), normal, special);
    wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(du, 0x400)), subnormal, wide);
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    const hn::RebindToUnsigned<D> du;
    const auto size_of_v = hn::Abs(v);
    const auto magnitude = hn::BitCast(du, size_of_v);
    const auto odd = hn::And(hn::ShiftRight<13>(magnitude), hn::Set(du, 1));
    const auto rounded = hn::Add(hn::Add(magnitude, hn::Set(du, 0xFFF - exponent_shift)), odd);
    const auto normal = hn::Min(hn::ShiftRight<13>(rounded), hn::Set(du, infinity));
    // At 0.5, floats are spaced as the subnormals are, so the addition does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(du, hn::Add(size_of_v, half)), hn::BitCast(du, half));
    const auto tiny = hn::RebindMask(du, hn::Lt(size_of_v, hn::Set(d, 0x1p-14F)));
    auto narrow = hn::IfThenElse(tiny, subnormal, normal);
    narrow = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(v)), hn::Set(du, 0x7E00), narrow);
    const auto sign = hn::ShiftRight<16>(hn::Xor(hn::BitCast(du, v), magnitude));
    low_bits<std::uint16_t>::store(du, hn::Or(narrow, sign), to);
  }

 private:
  static constexpr std::uint32_t exponent_shift = (127U - 15U) << 23U;
  static constexpr std::uint32_t infinity = 0x7C00;
};

#endif

}  // namespace convene::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
