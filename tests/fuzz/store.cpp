// A client's bytes, parsed and executed by a store. How they are split must make no difference.

#include "bootstrap/store_table.hpp"
#include "fuzz/require.hpp"

namespace {

using namespace convene::bootstrap;
using convene::test::require;

/// Returns the replies, and then whether the connection stays open.
std::pair<std::string, bool> serve(std::string_view bytes, std::size_t piece) {
  std::string replies;
  store_session session(std::make_shared<store_table>(),
                        [&](std::string_view reply) { replies += reply; });
  request_parser parser;
  while (true) {
    const request_parser::status status = parser.next();
    if (status == request_parser::status::incomplete) {
      if (bytes.empty()) return {replies, true};
      const std::string_view next = bytes.substr(0, piece);
      parser.feed(next);
      bytes.remove_prefix(next.size());
    } else if (status == request_parser::status::malformed || !session.execute(parser.request())) {
      return {replies, false};
    }
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  require(serve(bytes, size) == serve(bytes, std::size_t{data[0]} + 1));
  return 0;
}
