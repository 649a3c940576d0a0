#include "net/secure_stream.hpp"

#include "core/codec.hpp"
#include "net/hmac.hpp"

namespace convene::net {
namespace {

/// The text that an end signs. It includes the role, so an attacker cannot reflect an end's own "no
/// TLS" back to it.
std::string tls_preference(tls_session::role of, bool wants_tls) {
  return core::encoder().put("wish").put(of == tls_session::role::server).put(wants_tls).bytes();
}

[[noreturn]] void raise_altered() {
  core::raise(errc::unauthorized, "a message was altered on its way");
}

}  // namespace

void secure_stream::move_to(const asio::any_io_executor& executor) {
  const int family = socket_.local_endpoint().protocol().family();
  socket_ = adopt(executor, core::descriptor(socket_.release()), family);
}

/// Behind a proxy, only one end may see that the other is on another host, so each end sends what
/// it sees. It sends that as an HMAC, so that nobody in between can downgrade the connection.
asio::awaitable<void> secure_stream::negotiate() {
  using role = tls_session::role;
  const bool leaves_host = !stays_on_host(socket_.native_handle());
  write(hmac(key_, tls_preference(role_, leaves_host)));
  co_await flush();
  const std::string theirs = co_await net::read_exactly(socket_, hmac_bytes);
  const role other = role_ == role::client ? role::server : role::client;
  const bool is_asked = is_hmac(theirs, key_, tls_preference(other, true));
  if (!is_asked && !is_hmac(theirs, key_, tls_preference(other, false))) raise_altered();
  if (!is_asked && !leaves_host) co_return;

  // TLS gets a derived key, so that no key serves both it and the HMACs above.
  tls_ = std::make_unique<tls_session>(role_, hmac(key_, "TLS"));
  while (true) {
    const bool is_over = tls_->handshake();
    take_records();
    co_await flush();
    if (is_over) co_return;
    co_await read_record();
  }
}

/// Reads exactly one TLS record, whose length is in bytes 3 and 4 of its header.
asio::awaitable<void> secure_stream::read_record() {
  asio::streambuf& input = tls_->input();
  const std::string header = co_await net::read_exactly(socket_, tls_session::record_header_bytes);
  const auto byte = [&](std::size_t at) {
    return std::size_t{static_cast<std::uint8_t>(header[at])};
  };
  const std::string record = header + co_await net::read_exactly(socket_, byte(3) << 8U | byte(4));
  input.commit(asio::buffer_copy(input.prepare(record.size()), asio::buffer(record)));
}

asio::awaitable<std::string> secure_stream::read_exactly(std::size_t size) {
  if (!tls_) co_return co_await net::read_exactly(socket_, size);
  std::string text(size, '\0');
  for (std::span<std::byte> rest = std::as_writable_bytes(std::span(text)); !rest.empty();) {
    if (!tls_->has_input()) co_await read_record();
    const std::optional<std::size_t> filled = tls_->decrypt(rest);
    if (!filled) raise_altered();
    rest = rest.subspan(*filled);
  }
  co_return text;
}

void secure_stream::take_records() {
  const asio::const_buffer records = tls_->output().data();
  unsent_.append(static_cast<const char*>(records.data()), records.size());
  tls_->output().consume(records.size());
}

void secure_stream::write(std::string_view bytes) {
  if (!tls_) {
    unsent_ += bytes;
  } else if (!bytes.empty()) {
    tls_->encrypt(std::as_bytes(std::span(bytes)));
    take_records();
  }
  write_some();
}

asio::error_code secure_stream::write_some() noexcept {
  if (unsent_.empty()) return {};
  const ssize_t size =
      send(socket_.native_handle(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (size < 0) return {errno == EAGAIN ? 0 : errno, asio::system_category()};
  unsent_.erase(0, static_cast<std::size_t>(size));
  return {};
}

asio::awaitable<void> secure_stream::flush() {
  while (true) {
    if (const asio::error_code failed = write_some()) throw std::system_error(failed);
    if (unsent_.empty()) co_return;
    co_await socket_.async_wait(stream_socket::wait_write);
  }
}

}  // namespace convene::net
