#include "tensor/kernels.hpp"

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include <hwy/cache_control.h>

#include "core/prefetch.hpp"
#include "tensor/float_mode.hpp"
#include "tensor/indexed_fold.hpp"

// Highway compiles the rest of this file once for each instruction set.
#define HWY_TARGET_INCLUDE "tensor/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "tensor/formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace convene::kernels::HWY_NAMESPACE {

constexpr std::size_t line_bytes = 64;
constexpr std::size_t prefetch_distance = 2048;

struct sum {
  template <class V>
  static HWY_INLINE V apply(V a, V b) {
    return hn::Add(a, b);
  }
};

struct product {
  template <class V>
  static HWY_INLINE V apply(V a, V b) {
    return hn::Mul(a, b);
  }
};

template <reduce_op Op>
struct bitwise {
  template <class V>
  static HWY_INLINE V apply(V a, V b) {
    if constexpr (Op == reduce_op::bit_and) return hn::And(a, b);
    if constexpr (Op == reduce_op::bit_or) return hn::Or(a, b);
    return hn::Xor(a, b);
  }
};

/// Min or max. Of two equal values, such as 0 and -0, the first is kept.
template <bool Greatest>
struct extreme {
  template <class V>
  static HWY_INLINE V apply(V a, V b) {
    if constexpr (std::is_floating_point_v<hn::TFromV<V>>) {
      // A NaN in `a` stays because it compares false.
      const auto better = Greatest ? hn::Gt(b, a) : hn::Lt(b, a);
      return hn::IfThenElse(hn::Or(better, hn::IsNaN(b)), b, a);
    } else {
      return Greatest ? hn::Max(a, b) : hn::Min(a, b);
    }
  }
};

/// Without `UnifyNans`, the caller's format must make every NaN the same one.
template <bool UnifyNans = true, class D>
HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> v, int divisor) {
  using lane = hn::TFromD<D>;
  // Floats are divided, and every NaN becomes the same one. Integers: see `fold_integer_average`.
  if constexpr (std::is_floating_point_v<lane>) {
    if (divisor != 1) v = hn::Div(v, hn::Set(d, static_cast<lane>(divisor)));
    if (UnifyNans)
      v = hn::IfThenElse(hn::IsNaN(v), hn::Set(d, std::numeric_limits<lane>::quiet_NaN()), v);
  }
  return v;
}

/// Folds two vectors at a time. Returns how many elements it did; the caller folds the rest. `rest`
/// is a range of the sources after `first`.
template <class In, class Out, class Op, class D, class Sources>
HWY_INLINE std::size_t fold_pairs(D d, std::byte* out, const std::byte* first, Sources rest,
                                  std::size_t count, int divisor) {
  constexpr bool alternate =
      HWY_TARGET != HWY_SCALAR && std::is_same_v<In, bfloat16> && std::is_same_v<Out, bfloat16>;
  using reader = std::conditional_t<alternate, alternating, halves<In>>;
  using writer = std::conditional_t<alternate, alternating, halves<Out>>;
  const std::size_t lanes = hn::Lanes(d);
  std::size_t index = 0;
  for (; index + 2 * lanes <= count; index += 2 * lanes) {
    const std::size_t at = index * In::size;
    auto a = reader::template load<false>(d, first + at);
    auto b = reader::template load<true>(d, first + at);
    for (const std::byte* source : rest) {
      a = Op::apply(a, reader::template load<false>(d, source + at));
      b = Op::apply(b, reader::template load<true>(d, source + at));
    }
    writer::store(d, finish<!alternate>(d, a, divisor), finish<!alternate>(d, b, divisor),
                  out + index * Out::size);
  }
  return index;
}

template <class In, class Out, class Op, class D>
HWY_INLINE std::size_t fold_vectors(D d, std::byte* out, std::span<const std::byte* const> sources,
                                    std::size_t count, int divisor) {
  // The commonest fold gets a loop with no branch, which lets more cache misses overlap.
  if constexpr (std::is_same_v<Op, sum> && std::is_floating_point_v<typename In::lane>) {
    if (sources.size() == 2 && divisor == 1)
      return fold_pairs<In, Out, Op>(d, out, sources[0], std::array{sources[1]}, count, 1);
  }
  return fold_pairs<In, Out, Op>(d, out, sources.front(), sources.subspan(1), count, divisor);
}

template <class In, class Out, class Op>
void fold(std::byte* out, std::span<const std::byte* const> sources, std::size_t count,
          int divisor) {
  const default_float_mode mode;
  const hn::ScalableTag<typename In::lane> wide;
  const hn::CappedTag<typename In::lane, 1> one;
  for (auto i = fold_vectors<In, Out, Op>(wide, out, sources, count, divisor); i < count; ++i) {
    auto v = In::load(one, sources.front() + i * In::size);
    for (const std::byte* source : sources.subspan(1)) {
      v = Op::apply(v, In::load(one, source + i * In::size));
    }
    Out::store(one, finish(one, v, divisor), out + i * Out::size);
  }
}

/// No instruction set divides integers in vectors. A double holds the 32-bit quotients exactly.
template <class T>
void fold_integer_average(std::byte* out, std::span<const std::byte* const> sources,
                          std::size_t count, int divisor) {
  using bits = plain<std::make_unsigned_t<T>>;
  using wide = std::conditional_t<sizeof(T) == 8, T, double>;
  fold<bits, bits, sum>(out, sources, count, 1);
  if (divisor == 1) return;
  const default_float_mode mode;
  for (std::size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, out + i * sizeof value, sizeof value);
    value = static_cast<T>(static_cast<wide>(value) / static_cast<wide>(divisor));
    std::memcpy(out + i * sizeof value, &value, sizeof value);
  }
}

/// Folds elements that each consist of `Parts` elements of `Fold`, so that dtypes share a kernel.
template <std::size_t Parts, fold_function Fold>
void fold_parts(std::byte* out, std::span<const std::byte* const> sources, std::size_t count,
                int divisor) {
  Fold(out, sources, count * Parts, divisor);
}

/// `Format` is one of bytes, and an element has `Bytes` of them.
template <class Format, std::size_t Bytes>
fold_function select_bitwise(reduce_op op) {
  using enum reduce_op;
  if (op == bit_and) return fold_parts<Bytes, fold<Format, Format, bitwise<bit_and>>>;
  if (op == bit_or) return fold_parts<Bytes, fold<Format, Format, bitwise<bit_or>>>;
  return fold_parts<Bytes, fold<Format, Format, bitwise<bit_xor>>>;
}

template <class T>
fold_function select_indexed(reduce_op op) {
  return op == reduce_op::max ? fold_indexed<true, T> : fold_indexed<false, T>;
}

template <class Format>
fold_function select_float(reduce_op op) {
  if (op == reduce_op::product) return fold<Format, Format, product>;
  if (op == reduce_op::min) return fold<Format, Format, extreme<false>>;
  if (op == reduce_op::max) return fold<Format, Format, extreme<true>>;
  return fold<Format, Format, sum>;
}

template <class T>
fold_function select_integer(reduce_op op) {
  // Unsigned arithmetic wraps, and gives the same bits for either sign.
  using bits = plain<std::make_unsigned_t<T>>;
  using factors = std::conditional_t<sizeof(T) == 1, widened_byte, bits>;
  if (op == reduce_op::product) return fold<factors, factors, product>;
  if (op == reduce_op::min) return fold<plain<T>, plain<T>, extreme<false>>;
  if (op == reduce_op::max) return fold<plain<T>, plain<T>, extreme<true>>;
  if (op == reduce_op::average) return fold_integer_average<T>;
  if (op == reduce_op::sum) return fold<bits, bits, sum>;
  return select_bitwise<plain<std::uint8_t>, sizeof(T)>(op);
}

fold_function select_fold(dtype type, reduce_op op) {
  switch (type) {
    case dtype::int8:
      return select_integer<std::int8_t>(op);
    case dtype::uint8:
      return select_integer<std::uint8_t>(op);
    case dtype::int16:
      return select_integer<std::int16_t>(op);
    case dtype::uint16:
      return select_integer<std::uint16_t>(op);
    case dtype::int32:
      return select_integer<std::int32_t>(op);
    case dtype::uint32:
      return select_integer<std::uint32_t>(op);
    case dtype::int64:
      return select_integer<std::int64_t>(op);
    case dtype::uint64:
      return select_integer<std::uint64_t>(op);
    case dtype::float16:
      return select_float<float16>(op);
    case dtype::bfloat16:
      return select_float<bfloat16>(op);
    case dtype::float32:
      return select_float<plain<float>>(op);
    case dtype::float64:
      return select_float<plain<double>>(op);
    case dtype::boolean:
      return select_bitwise<truth, 1>(on_booleans(op));
    case dtype::complex64:
      return fold_parts<2, fold<plain<float>, plain<float>, sum>>;
    case dtype::complex128:
      return fold_parts<2, fold<plain<double>, plain<double>, sum>>;
    case dtype::indexed_float32:
      return select_indexed<float>(op);
    case dtype::indexed_float64:
      return select_indexed<double>(op);
    case dtype::indexed_int32:
      return select_indexed<std::int32_t>(op);
    case dtype::indexed_int64:
      return select_indexed<std::int64_t>(op);
    default:
      return nullptr;
  }
}

fold_function select_widen(dtype half) {
  return half == dtype::float16 ? fold<float16, plain<float>, sum>
                                : fold<bfloat16, plain<float>, sum>;
}

fold_function select_narrow(dtype half) {
  return half == dtype::float16 ? fold<plain<float>, float16, sum>
                                : fold<plain<float>, bfloat16, sum>;
}

/// Copies whole cache lines; `to` is aligned to one. It prefetches by hand, because the processor's
/// own prefetching stops at each page, and does not take lines from other cores for writing.
template <bool BypassCache>
void copy_lines(std::byte* to, const std::byte* from, std::size_t size) {
  const hn::CappedTag<std::uint64_t, line_bytes / 8> d;
  for (std::size_t line = 0; line < size; line += line_bytes) {
    if (line + prefetch_distance < size) {
      __builtin_prefetch(from + line + prefetch_distance, 0, 2);
      if (!BypassCache) core::prefetch_to_write(to + line + prefetch_distance);
    }
    for (std::size_t at = 0; at < line_bytes; at += 8 * hn::Lanes(d)) {
      const auto v = plain<std::uint64_t>::load(d, from + line + at);
      auto* place = reinterpret_cast<std::uint64_t*>(to + line + at);
      BypassCache ? hn::Stream(v, d, place) : hn::Store(v, d, place);
    }
  }
  // Non-temporal stores are weakly ordered. This fence puts them before any later release store.
  if (BypassCache) hwy::FlushStream();
}

void copy_whole_lines(std::byte* to, const std::byte* from, std::size_t size, bool bypass_cache) {
  bypass_cache ? copy_lines<true>(to, from, size) : copy_lines<false>(to, from, size);
}

void copy_prefetching(std::byte* to, const std::byte* from, std::size_t size,
                      const std::byte* upcoming) {
  using words = plain<std::uint64_t>;
  const hn::CappedTag<std::uint64_t, line_bytes / 8> d;
  std::size_t line = 0;
  for (; line + line_bytes <= size; line += line_bytes) {
    __builtin_prefetch(upcoming + line, 0, 2);
    for (std::size_t at = 0; at < line_bytes; at += 8 * hn::Lanes(d))
      words::store(d, words::load(d, from + line + at), to + line + at);
  }
  if (line < size) std::memcpy(to + line, from + line, size - line);
}

}  // namespace convene::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace convene::kernels {

HWY_EXPORT(select_fold);
HWY_EXPORT(select_widen);
HWY_EXPORT(select_narrow);
HWY_EXPORT(copy_whole_lines);
HWY_EXPORT(copy_prefetching);

namespace {

/// From another core's cache, `memcpy` is a tenth faster than `copy_lines` on AMD's Zen 5.
bool memcpy_is_faster() noexcept {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

void copy(std::byte* to, std::span<const std::byte> from, bool bypass_cache) noexcept {
  using HWY_NAMESPACE::line_bytes;
  std::size_t done = 0;
  if (from.size() >= smallest_bypassing_copy && (bypass_cache || !memcpy_is_faster())) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % line_bytes;
    const std::size_t body = (from.size() - head) / line_bytes * line_bytes;
    std::memcpy(to, from.data(), head);
    HWY_DYNAMIC_DISPATCH(copy_whole_lines)(to + head, from.data() + head, body, bypass_cache);
    done = head + body;
  }
  std::memcpy(to + done, from.data() + done, from.size() - done);
}

void copy_and_prefetch(std::byte* to, std::span<const std::byte> from,
                       const std::byte* upcoming) noexcept {
  HWY_DYNAMIC_DISPATCH(copy_prefetching)(to, from.data(), from.size(), upcoming);
}

fold_function find_fold(dtype type, reduce_op op) noexcept {
  return HWY_DYNAMIC_DISPATCH(select_fold)(type, op);
}

fold_function find_widen(dtype half) noexcept { return HWY_DYNAMIC_DISPATCH(select_widen)(half); }

fold_function find_narrow(dtype half) noexcept { return HWY_DYNAMIC_DISPATCH(select_narrow)(half); }

}  // namespace convene::kernels
#endif
