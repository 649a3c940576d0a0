#include "support/oracle.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>

namespace convene::test {
namespace {

template <class T>
T load(const bytes& data, std::size_t index) {
  T value;
  std::memcpy(&value, data.data() + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void store(bytes& data, std::size_t index, T value) {
  std::memcpy(data.data() + index * sizeof value, &value, sizeof value);
}

struct half_format {
  explicit half_format(dtype type)
      : fraction(type == dtype::float16 ? 10 : 7), bias(type == dtype::float16 ? 15 : 127) {}

  int infinity() const { return (2 * bias + 1) << fraction; }

  double decode(int bits) const {
    const int magnitude = bits & 0x7FFF;
    const int exponent = std::max(magnitude >> fraction, 1);
    double value = std::ldexp(magnitude - ((exponent - 1) << fraction), exponent - bias - fraction);
    if (magnitude >= infinity()) value = magnitude == infinity() ? HUGE_VAL : NAN;
    return bits == magnitude ? value : -value;
  }

  int encode(double value) const {
    if (std::isnan(value)) return infinity() | 1 << (fraction - 1);
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity();
    const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + bias, 1);
    const auto steps =
        static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), bias + fraction - exponent)));
    return sign | std::min(((exponent - 1) << fraction) + steps, infinity());
  }

  int fraction;
  int bias;
};

void store_float(dtype type, bytes& data, std::size_t index, double value) {
  if (std::isnan(value)) value = std::numeric_limits<double>::quiet_NaN();
  if (type == dtype::float64) return store(data, index, value);
  if (type == dtype::float32) return store(data, index, static_cast<float>(value));
  store(data, index, static_cast<std::uint16_t>(half_format(type).encode(value)));
}

template <class T>
void fold_floats(dtype type, reduce_op op, const std::vector<bytes>& inputs, bytes& out) {
  for (std::size_t i = 0; i < out.size() / size_of(type); ++i) {
    auto result = static_cast<T>(float_at(type, inputs[0], i));
    for (std::size_t rank = 1; rank < inputs.size(); ++rank) {
      const auto value = static_cast<T>(float_at(type, inputs[rank], i));
      if (op == reduce_op::sum || op == reduce_op::average) result += value;
      if (op == reduce_op::product) result *= value;
      if (op == reduce_op::min) result = std::isnan(value) ? value : std::min(result, value);
      if (op == reduce_op::max) result = std::isnan(value) ? value : std::max(result, value);
    }
    store_float(type, out, i,
                op == reduce_op::average ? result / static_cast<T>(inputs.size()) : result);
  }
}

template <class T>
void fold_integers(reduce_op op, const std::vector<bytes>& inputs, bytes& out) {
  using wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  for (std::size_t i = 0; i < out.size() / sizeof(T); ++i) {
    T result = load<T>(inputs[0], i);
    for (std::size_t rank = 1; rank < inputs.size(); ++rank) {
      const T value = load<T>(inputs[rank], i);
      if (op == reduce_op::sum || op == reduce_op::average)
        __builtin_add_overflow(result, value, &result);
      if (op == reduce_op::product) __builtin_mul_overflow(result, value, &result);
      if (op == reduce_op::min) result = std::min(result, value);
      if (op == reduce_op::max) result = std::max(result, value);
      if (op == reduce_op::bit_and) result &= value;
      if (op == reduce_op::bit_or) result |= value;
      if (op == reduce_op::bit_xor) result ^= value;
    }
    if (op == reduce_op::average)
      result = static_cast<T>(result / static_cast<wide>(inputs.size()));
    store(out, i, result);
  }
}

void fold_booleans(reduce_op op, const std::vector<bytes>& inputs, bytes& out) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    std::size_t trues = 0;
    for (const bytes& input : inputs) trues += input[i] != std::byte{} ? 1U : 0U;
    bool result = trues > 0;
    if (op == reduce_op::product || op == reduce_op::min || op == reduce_op::bit_and)
      result = trues == inputs.size();
    if (op == reduce_op::bit_xor) result = trues % 2 == 1;
    store(out, i, result);
  }
}

template <class T>
void fold_with_indices(reduce_op op, const std::vector<bytes>& inputs, bytes& out) {
  // The least key wins. A long double holds every value exactly.
  const auto key = [op](const indexed<T>& each) {
    const long double value =
        (op == reduce_op::max ? -1 : 1) * static_cast<long double>(each.value);
    const bool is_number = !std::isnan(value);
    return std::tuple(is_number, is_number ? value : 0, each.index, !std::signbit(value));
  };
  for (std::size_t i = 0; i < out.size() / sizeof(indexed<T>); ++i) {
    auto best = load<indexed<T>>(inputs[0], i);
    for (const bytes& input : inputs) {
      if (const auto next = load<indexed<T>>(input, i); key(next) < key(best)) best = next;
    }
    if (std::isnan(best.value)) best.value = std::numeric_limits<T>::quiet_NaN();
    store(out, i, best);
  }
}

/// Few values and few indices, so that every kind of tie is common.
template <class T>
bytes tied_elements(std::size_t count, std::uint64_t seed) {
  using limits = std::numeric_limits<T>;
  const std::array<T, 6> values{limits::lowest(), -1, -T(0), 0, limits::max(), limits::quiet_NaN()};
  bytes data(count * sizeof(indexed<T>));
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t dice = mix(mix(seed) + i);
    store(data, i, indexed<T>{values[dice % values.size()], static_cast<int>(dice >> 62U) - 1});
  }
  return data;
}

dtype component_of(dtype complex) {
  return complex == dtype::complex64 ? dtype::float32 : dtype::float64;
}

}  // namespace

std::uint64_t mix(std::uint64_t value) {
  value = (value + 0x9E3779B97F4A7C15) * 0xD6E8FEB86659FD93;
  value = (value ^ value >> 32U) * 0xD6E8FEB86659FD93;
  return value ^ value >> 32U;
}

bytes random_bytes(std::size_t size, std::uint64_t seed) {
  bytes data((size + 7) / 8 * 8);
  const std::uint64_t base = mix(seed);
  for (std::size_t i = 0; i < data.size() / 8; ++i) store(data, i, mix(base + i));
  data.resize(size);
  return data;
}

bytes orderless_elements(dtype type, std::size_t count, std::uint64_t seed) {
  if (is_complex(type)) return orderless_elements(component_of(type), 2 * count, seed);
  if (type == dtype::indexed_float32) return tied_elements<float>(count, seed);
  if (type == dtype::indexed_float64) return tied_elements<double>(count, seed);
  if (type == dtype::indexed_int32) return tied_elements<std::int32_t>(count, seed);
  if (type == dtype::indexed_int64) return tied_elements<std::int64_t>(count, seed);
  if (type == dtype::boolean) {
    bytes flags = random_bytes(count, seed);
    for (std::byte& flag : flags) flag &= std::byte{1};
    return flags;
  }
  if (!is_float(type)) return random_bytes(count * size_of(type), seed);
  constexpr std::array choices{-3.0, -2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 3.0};
  bytes data(count * size_of(type));
  for (std::size_t i = 0; i < count; ++i)
    store_float(type, data, i, choices[mix(mix(seed) + i) % choices.size()]);
  return data;
}

bytes rough_floats(dtype type, std::size_t count, std::uint64_t seed) {
  bytes data(count * size_of(type));
  for (std::size_t i = 0; i < count; ++i) {
    store_float(type, data, i,
                static_cast<double>(static_cast<std::int64_t>(mix(mix(seed) + i))) / 3e18);
  }
  return data;
}

bytes to_floats(dtype type, std::span<const double> values) {
  bytes data(values.size() * size_of(type));
  for (std::size_t i = 0; i < values.size(); ++i) store_float(type, data, i, values[i]);
  return data;
}

double float_at(dtype type, const bytes& data, std::size_t index) {
  if (type == dtype::float64) return load<double>(data, index);
  if (type == dtype::float32) return load<float>(data, index);
  return half_format(type).decode(load<std::uint16_t>(data, index));
}

bytes fold(dtype type, reduce_op op, const std::vector<bytes>& inputs) {
  if (is_complex(type)) return fold(component_of(type), op, inputs);
  bytes out(inputs.at(0).size());
  if (type == dtype::boolean) fold_booleans(op, inputs, out);
  if (type == dtype::indexed_float32) fold_with_indices<float>(op, inputs, out);
  if (type == dtype::indexed_float64) fold_with_indices<double>(op, inputs, out);
  if (type == dtype::indexed_int32) fold_with_indices<std::int32_t>(op, inputs, out);
  if (type == dtype::indexed_int64) fold_with_indices<std::int64_t>(op, inputs, out);
  if (type == dtype::int16) fold_integers<std::int16_t>(op, inputs, out);
  if (type == dtype::uint16) fold_integers<std::uint16_t>(op, inputs, out);
  if (type == dtype::int8) fold_integers<std::int8_t>(op, inputs, out);
  if (type == dtype::uint8) fold_integers<std::uint8_t>(op, inputs, out);
  if (type == dtype::int32) fold_integers<std::int32_t>(op, inputs, out);
  if (type == dtype::uint32) fold_integers<std::uint32_t>(op, inputs, out);
  if (type == dtype::int64) fold_integers<std::int64_t>(op, inputs, out);
  if (type == dtype::uint64) fold_integers<std::uint64_t>(op, inputs, out);
  if (type == dtype::float64) fold_floats<double>(type, op, inputs, out);
  if (is_float(type) && type != dtype::float64) fold_floats<float>(type, op, inputs, out);
  return out;
}

}  // namespace convene::test
