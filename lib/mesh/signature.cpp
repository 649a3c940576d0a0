#include "mesh/signature.hpp"

#include <fmt/format.h>

namespace convene::mesh {
namespace {

std::string_view device_suffix(const signature& s) noexcept {
  return (s.flags & signature::on_gpu) != 0 ? " on a GPU" : "";
}

}  // namespace

std::string to_string(const signature& s) {
  using detail::op_kind;
  if ((s.flags & signature::prologue) != 0) {
    const std::string_view name = detail::to_string(static_cast<op_kind>(s.op));
    return s.kind == op_kind::barrier ? fmt::format("{} with key {}", name, s.count)
                                      : std::string(name);
  }
  std::string text(detail::to_string(s.kind));
  if (is_reduction(s.kind)) {
    text += fmt::format("({}{})", to_string(static_cast<reduce_op>(s.op)),
                        (s.flags & signature::reproducible) != 0 ? ", reproducible" : "");
  }
  if (s.kind == op_kind::barrier || s.kind == op_kind::split) return text;
  const std::string_view type =
      s.type == signature::any_dtype ? "elements" : to_string(static_cast<dtype>(s.type));
  if (s.kind == op_kind::all_to_all_v)
    return fmt::format("{} of {}{}", text, type, device_suffix(s));
  text += fmt::format(" of {} {}{}", s.count, type, device_suffix(s));
  if (is_rooted(s.kind)) text += fmt::format(" with root {}", s.extra);
  if (s.kind == op_kind::all_gather_v)
    text += fmt::format(" with counts that hash to {:x}", s.extra);
  return text;
}

std::string name_amount(const signature& s, std::uint64_t bytes) {
  const auto type = static_cast<dtype>(s.type);
  if (size_of(type) == 0) return fmt::format("{} bytes", bytes);
  return fmt::format("{} {}{}", bytes / size_of(type), to_string(type), device_suffix(s));
}

}  // namespace convene::mesh
