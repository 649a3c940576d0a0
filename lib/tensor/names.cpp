#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/detail/op_kind.hpp>
#include <convene/options.hpp>
#include <convene/tensor_view.hpp>

namespace convene {
namespace {

template <class Enum, std::size_t Size>
std::string_view name_in(const std::array<const char*, Size>& names, Enum value) noexcept {
  const auto index = static_cast<std::size_t>(value);
  return index < Size ? names[index] : "unknown";
}

}  // namespace

std::string_view to_string(dtype type) noexcept {
  static constexpr std::array names{
      "int8",          "uint8",           "int32",           "uint32",          "int64",
      "uint64",        "float16",         "bfloat16",        "float32",         "float64",
      "int16",         "boolean",         "float8_e4m3",     "float8_e5m2",     "uint16",
      "complex64",     "complex128",      "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0",
      "float4_e2m1x2", "indexed_float32", "indexed_float64", "indexed_int32",   "indexed_int64"};
  static_assert(size_of(static_cast<dtype>(names.size())) == 0, "name the new dtype");
  return name_in(names, type);
}

std::string_view to_string(reduce_op op) noexcept {
  static constexpr std::array names{"sum",     "product", "min",    "max",
                                    "average", "bit_and", "bit_or", "bit_xor"};
  return name_in(names, op);
}

std::string to_string(const shape& extents) {
  return fmt::format("[{}]", fmt::join(extents, ", "));
}

std::string to_string(device where) {
  return where.is_host() ? "host" : fmt::format("cuda:{}", where.index());
}

std::string_view detail::to_string(op_kind kind) noexcept {
  const auto* const found = std::ranges::find(op_trait::table, kind, &op_trait::row::kind);
  return found != op_trait::table.end() ? found->name : "unknown";
}

}  // namespace convene
