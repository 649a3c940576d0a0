#include "bootstrap/store_protocol.hpp"

#include <array>
#include <utility>

#include "core/codec.hpp"

namespace convene::bootstrap {
namespace {

// The arguments of each `query`, by its value. k: key, v: value, u: u32, i: i64, K: a count and
// that many keys, P: a count and that many pairs of key and value.
constexpr std::array<std::string_view, 19> grammar{"u",  "kv", "kvv", "k", "ki", "K", "K",
                                                   "",   "k",  "kv",  "K", "P",  "",  "u",
                                                   "kv", "k",  "k",   "",  "ki"};
constexpr char query_field = 'q';
constexpr std::uint32_t store_magic = 0x3C85F7CE;

}  // namespace

std::string validation() { return core::encoder().put(query::validate).put(store_magic).bytes(); }

std::string probe() {
  return core::encoder().put(query::check).put(std::uint64_t{1}).put(probe_key).bytes();
}

void request_parser::feed(std::string_view bytes) {
  buffer_.erase(0, std::exchange(parsed_, 0));
  buffer_ += bytes;
}

request_parser::status request_parser::next() {
  if (expected_.empty()) {
    expected_ = query_field;
    request_ = {};
    request_bytes_ = 0;
  }
  while (!expected_.empty()) {
    if (const status s = parse_field(expected_.back()); s != status::complete) return s;
  }
  return status::complete;
}

request_parser::status request_parser::parse_field(char field) {
  const std::string_view rest = std::string_view(buffer_).substr(parsed_);
  core::decoder in(rest);
  std::string follows;
  if (field == query_field) {
    const auto code = in.get<std::uint8_t>();
    if (code >= grammar.size()) return status::malformed;
    request_.what = static_cast<query>(code);
    follows.assign(grammar[code].rbegin(), grammar[code].rend());
  } else if (field == 'u' || field == 'i') {
    request_.number = field == 'u' ? in.get<std::uint32_t>() : in.get<std::int64_t>();
  } else if (field == 'K' || field == 'P') {
    const auto count = in.get<std::uint64_t>();
    if (count > max_keys_in_request) return status::malformed;
    for (std::size_t i = 0; i < count; ++i) follows += field == 'K' ? "k" : "vk";
  } else {
    const auto length = core::decoder(rest).get<std::uint64_t>();
    if (length > (field == 'k' ? max_key_bytes : max_value_bytes) ||
        request_bytes_ + length > max_request_bytes) {
      return status::malformed;
    }
    const std::string_view text = in.get_string();
    if (in.ok()) request_.strings.emplace_back(text);
    request_bytes_ += text.size();
  }
  if (!in.ok()) return status::incomplete;
  parsed_ += rest.size() - in.remaining();
  expected_.pop_back();
  expected_ += follows;
  return status::complete;
}

}  // namespace convene::bootstrap
