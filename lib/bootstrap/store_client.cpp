#include "bootstrap/store_client.hpp"

#include "bootstrap/store_protocol.hpp"
#include "core/codec.hpp"

namespace convene::bootstrap {
namespace {

/// The start of a request about one key. PyTorch's client puts a slash before every key.
core::encoder about(query what, std::string_view key) {
  core::encoder request;
  request.put(what);
  if (what == query::check || what == query::wait) request.put(std::uint64_t{1});
  request.put("/" + std::string(key));
  return request;
}

}  // namespace

asio::awaitable<void> store_client::open(std::string secret, bool external, std::string whom) {
  // Send it in one write: PyTorch's server drops a client whose validation arrives in two parts.
  const std::string request = validation() + probe();
  co_await net::write_all(socket_, request);
  const std::string reply = co_await net::read_exactly(socket_, 1);
  const auto kind = core::decoder(reply).get<store_kind>();
  is_ours_ = kind != store_kind::foreign;
  if (kind == store_kind::guarded) {
    const net::credentials own{std::move(secret), std::string(store_audience)};
    co_await net::authenticate(socket_, own, {}, whom);
  } else if (kind == store_kind::refused && secret.empty()) {
    throw exception(net::refusal_without_secret(whom));
  } else if (kind == store_kind::refused ||
             (kind == store_kind::open && !secret.empty() && !external)) {
    throw exception(net::refusal(net::handshake::status::secret_only_here, whom));
  } else if (kind != store_kind::open && kind != store_kind::foreign) {
    net::raise_protocol_error();
  }
}

asio::awaitable<asio::ip::address> store_client::store_host() {
  if (socket_.local_endpoint().protocol().family() == AF_UNIX)
    co_return asio::ip::address_v4::loopback();
  const asio::ip::address remote = remote_address();
  if (!is_ours_) co_return remote;
  const std::string request = core::encoder().put(query::get).put(address_key).bytes();
  co_await net::write_all(socket_, request);
  const std::string text = co_await read_string();
  asio::error_code malformed;
  const asio::ip::address reported = asio::ip::make_address(text, malformed);
  co_return malformed || reported.is_loopback() ? remote : reported;
}

asio::awaitable<std::string> store_client::peek(std::string_view key) {
  // Check first: PyTorch's older server drops a client that sends a `get` for an absent key.
  const std::string check = about(query::check, key).bytes();
  co_await net::write_all(socket_, check);
  const std::string absent = co_await net::read_exactly(socket_, 1);
  if (absent[0] != 0) co_return std::string();
  const std::string request = about(query::get, key).bytes();
  co_await net::write_all(socket_, request);
  co_return co_await read_string();
}

asio::awaitable<void> store_client::set(std::string_view key, std::string_view value) {
  const std::string request = about(query::set, key).put(value).bytes();
  co_await net::write_all(socket_, request);
}

asio::awaitable<std::string> store_client::get(std::string_view key) {
  const std::string wait = about(query::wait, key).bytes();
  co_await net::write_all(socket_, wait);
  co_await net::read_exactly(socket_, 1);
  const std::string request = about(query::get, key).bytes();
  co_await net::write_all(socket_, request);
  co_return co_await read_string();
}

asio::awaitable<bool> store_client::compare_set(std::string_view key, std::string_view expected,
                                                std::string_view desired) {
  const std::string request = about(query::compare_set, key).put(expected).put(desired).bytes();
  co_await net::write_all(socket_, request);
  const std::string stored = co_await read_string();
  co_return stored == desired;
}

asio::awaitable<std::string> store_client::read_string() {
  const std::string prefix = co_await net::read_exactly(socket_, sizeof(std::uint64_t));
  const auto size = core::decoder(prefix).get<std::uint64_t>();
  if (size > max_value_bytes) {
    core::raise(errc::limit_exceeded, "the store sent a value of {} bytes, where the limit is {}",
                size, max_value_bytes);
  }
  co_return co_await net::read_exactly(socket_, size);
}

}  // namespace convene::bootstrap
