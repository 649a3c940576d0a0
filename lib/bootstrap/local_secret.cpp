#include "bootstrap/local_secret.hpp"

#include <asio/local/stream_protocol.hpp>

#include "bootstrap/job_socket.hpp"
#include "core/random.hpp"

namespace convene::bootstrap {
namespace {

std::string random_secret() {
  const auto bytes = core::random_value<net::nonce>();
  return {bytes.begin(), bytes.end()};
}

net::stream_endpoint secret_socket(std::uint64_t bootstrap_id) {
  return asio::local::stream_protocol::endpoint(
      fmt::format("{}convene-secret-{:016x}", '\0', bootstrap_id));
}

}  // namespace

secret_server::secret_server(core::scope& tasks, std::uint64_t bootstrap_id,
                             const core::logger& log, net::acceptor::on_shortage policy)
    : secret_(random_secret()), acceptor_(tasks, net::listen(secret_socket(bootstrap_id)), log) {
  acceptor_.open([this](net::acceptor::pending_connection& pending) { return serve(pending); },
                 policy);
}

asio::awaitable<void> secret_server::serve(net::acceptor::pending_connection& pending) {
  if (!leads_to_this_user(pending.socket()))
    core::raise(errc::unauthorized, "the connecting process runs as another user");
  net::write_now(pending.socket(), secret_);
  co_return;
}

asio::awaitable<std::string> fetch_secret(std::uint64_t bootstrap_id) {
  try {
    net::stream_socket socket =
        co_await net::connect(secret_socket(bootstrap_id), std::chrono::seconds(10));
    if (leads_to_this_user(socket))
      co_return co_await net::read_exactly(socket, sizeof(net::nonce));
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::connection_refused) throw;
  }
  co_return random_secret();
}

void refusal_log::note(net::stream_socket& socket) {
  asio::error_code has_closed;
  net::stream_endpoint far = socket.remote_endpoint(has_closed);
  std::string who = "a connection";
  if (!has_closed && far.protocol().family() != AF_UNIX)
    who += " from " + net::remote_endpoint(socket.native_handle()).address().to_string();
  log_(std::exchange(has_warned_, true) ? log_level::info : log_level::warning, "refused {}: {}",
       who, net::rule_without_secret);
}

}  // namespace convene::bootstrap
