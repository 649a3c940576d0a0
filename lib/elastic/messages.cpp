#include "elastic/messages.hpp"

#include <convene/join_request.hpp>

#include "core/codec.hpp"

namespace convene::elastic {
namespace {

constexpr std::uint64_t greeting_magic = 0x6a656e65766e6f63;  // "convenej"

static_assert(core::encoder::max_error_bytes <= max_body_bytes);

bool is_known(security_kind security) noexcept {
  return security >= security_kind::encrypt && security <= security_kind::none;
}

}  // namespace

std::string encode_greeting(std::uint64_t id) {
  return core::encoder().put(greeting_magic).put(id).bytes();
}

std::optional<std::uint64_t> parse_greeting(std::string_view bytes) {
  core::decoder in(bytes);
  const bool is_ours = in.get<std::uint64_t>() == greeting_magic;
  const auto id = in.get<std::uint64_t>();
  return is_ours && in.finished() ? std::optional(id) : std::nullopt;
}

std::string encode(const hello& said) {
  return core::encoder().put(said.version).put(said.security).bytes();
}

std::optional<hello> parse_hello(std::string_view body, std::uint32_t version) {
  core::decoder in(body);
  hello said{.version = in.get<std::uint32_t>()};
  if (in.ok() && said.version != version) return said;
  said.security = in.get<security_kind>();
  return in.finished() && is_known(said.security) ? std::optional(said) : std::nullopt;
}

std::string encode(const group_summary& summary) {
  core::encoder out;
  out.put(summary.size).put(summary.epoch).put(summary.security);
  return out.put(summary.terms).put(summary.address).put(summary.note).bytes();
}

std::optional<group_summary> parse_summary(std::string_view body) {
  core::decoder in(body);
  group_summary summary;
  summary.size = in.get<int>();
  summary.epoch = in.get<std::uint64_t>();
  summary.security = in.get<security_kind>();
  summary.terms = in.get_string();
  summary.address = in.get_string();
  summary.note = in.get_string();
  const bool is_valid = in.finished() && summary.size >= 1 && summary.size <= config::max_size &&
                        is_known(summary.security) &&
                        summary.note.size() <= join_request::max_note_bytes;
  return is_valid ? std::optional(std::move(summary)) : std::nullopt;
}

}  // namespace convene::elastic
