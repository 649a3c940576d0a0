#include "core/codec.hpp"

#include <algorithm>
#include <vector>

namespace convene::core {
namespace {

constexpr std::size_t max_ranks = 1024;
constexpr std::size_t max_message = 2000;
static_assert(1 + 8 + max_message + 2 + 2 * max_ranks <= encoder::max_error_bytes);

}  // namespace

encoder& encoder::put(const error& cause) {
  const auto ranks = cause.ranks().first(std::min(cause.ranks().size(), max_ranks));
  put(static_cast<std::uint8_t>(cause.code().value()));
  put(cause.message().substr(0, max_message));
  put(static_cast<std::uint16_t>(ranks.size()));
  for (const int rank : ranks) put(static_cast<std::uint16_t>(rank));
  return *this;
}

error decoder::get_error() {
  const auto code = static_cast<errc>(get<std::uint8_t>());
  const std::string_view message = get_string();
  const std::size_t count = get<std::uint16_t>();
  ok_ = ok_ && code >= errc::invalid_argument && code <= errc::no_quorum && count <= max_ranks;
  std::vector<int> ranks;
  while (ok_ && ranks.size() < count) ranks.push_back(get<std::uint16_t>());
  return ok_ ? error(code, std::string(message), std::move(ranks)) : error();
}

}  // namespace convene::core
