#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/detail/op_args.hpp>

namespace convene {
namespace {

template <class Enum, std::size_t Size>
std::string_view name_in(const std::array<const char*, Size>& names, Enum value) noexcept {
  const auto index = static_cast<std::size_t>(value);
  return index < Size ? names[index] : "unknown";
}

}  // namespace

std::string_view to_string(dtype type) noexcept {
  static constexpr std::array names{"int8",   "uint8",   "int32",       "uint32",     "int64",
                                    "uint64", "float16", "bfloat16",    "float32",    "float64",
                                    "int16",  "boolean", "float8_e4m3", "float8_e5m2"};
  return name_in(names, type);
}

std::string_view to_string(reduce_op op) noexcept {
  static constexpr std::array names{"sum", "product", "min", "max", "average"};
  return name_in(names, op);
}

std::string to_string(const shape& extents) {
  return fmt::format("[{}]", fmt::join(extents, ", "));
}

std::string to_string(device where) {
  return where.is_host() ? "host" : fmt::format("cuda:{}", where.index());
}

std::string_view detail::to_string(op_kind kind) noexcept {
  static constexpr std::array names{"all_reduce",
                                    "reduce",
                                    "reduce_scatter",
                                    "broadcast",
                                    "barrier",
                                    "all_gather",
                                    "all_gather_v",
                                    "gather",
                                    "scatter",
                                    "all_to_all",
                                    "all_to_all_v",
                                    "send",
                                    "recv",
                                    "split",
                                    "shrink",
                                    "failed",
                                    "close",
                                    "send_bundle",
                                    "recv_bundle",
                                    "recv_offer",
                                    "accept",
                                    "write",
                                    "read",
                                    "wait_unused",
                                    "serve",
                                    "get",
                                    "broadcast_bundle",
                                    "all_gather_tensor",
                                    "all_gather_list",
                                    "reduce_scatter_tensor",
                                    "reduce_scatter_list",
                                    "all_reduce_list",
                                    "compile"};
  return name_in(names, kind);
}

}  // namespace convene
