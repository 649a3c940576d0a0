#include "rendezvous/local_secret.hpp"

#include <asio/local/stream_protocol.hpp>

#include "core/random.hpp"
#include "rendezvous/job_socket.hpp"

namespace convene::rendezvous {
namespace {

std::string random_secret() {
  const auto bytes = core::random_value<core::nonce>();
  return {bytes.begin(), bytes.end()};
}

core::stream_endpoint secret_socket(std::uint64_t meeting) {
  return asio::local::stream_protocol::endpoint(
      fmt::format("{}convene-secret-{:016x}", '\0', meeting));
}

}  // namespace

secret_server::secret_server(core::scope& tasks, std::uint64_t meeting, const core::logger& log)
    : secret_(random_secret()), gate_(tasks, core::listen(secret_socket(meeting)), log) {
  gate_.open([this](core::gate::visitor& caller) { return answer(caller); });
}

asio::awaitable<void> secret_server::answer(core::gate::visitor& caller) {
  if (!leads_to_this_user(caller.socket()))
    core::raise(errc::unauthorized, "the caller runs as another user");
  core::write_now(caller.socket(), secret_);
  co_return;
}

asio::awaitable<std::string> fetch_secret(std::uint64_t meeting) {
  try {
    core::stream socket = co_await core::dial(secret_socket(meeting), std::chrono::seconds(10));
    if (leads_to_this_user(socket))
      co_return co_await core::read_exactly(socket, sizeof(core::nonce));
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::connection_refused) throw;
  }
  co_return random_secret();
}

void refusal_log::note(core::stream& caller) {
  asio::error_code has_hung_up;
  core::stream_endpoint far = caller.remote_endpoint(has_hung_up);
  std::string who = "a caller";
  if (!has_hung_up && far.protocol().family() != AF_UNIX)
    who += " from " + core::remote_endpoint(caller.native_handle()).address().to_string();
  log_(std::exchange(has_warned_, true) ? log_level::info : log_level::warning, "refused {}: {}",
       who, core::rule_without_secret);
}

}  // namespace convene::rendezvous
