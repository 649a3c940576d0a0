#include "net/tls.hpp"

#include <catch2/catch_test_macros.hpp>

#include <convene/error.hpp>

#include "support/oracle.hpp"
#include "support/tls_pair.hpp"

namespace convene::test {
namespace {

TEST_CASE("TLS does not start between ends with different keys") {
  CHECK_THROWS_AS(tls_pair(std::string(32, 'a'), std::string(32, 'b')), exception);
}

TEST_CASE("no change to a TLS record gives data") {
  const bytes text = random_bytes(40, 1);
  const std::size_t record_bytes = text.size() + 22;
  for (std::size_t at = 0; at <= record_bytes; ++at) {
    CAPTURE(at);
    const tls_pair ends;
    ends.client->encrypt(text);
    REQUIRE(ends.client->output().size() == record_bytes);
    // A length that has grown is found out by what follows.
    ends.client->encrypt(bytes(1000));
    const asio::const_buffer records = ends.client->output().data();
    if (at < record_bytes) static_cast<char*>(const_cast<void*>(records.data()))[at] ^= 1;
    pass_records(*ends.client, *ends.server);
    bytes received(text.size());
    const auto filled = ends.server->decrypt(received);
    CHECK(filled == (at < record_bytes ? std::nullopt : std::optional(text.size())));
    CHECK(received == (at < record_bytes ? bytes(text.size()) : text));
  }
}

}  // namespace
}  // namespace convene::test
