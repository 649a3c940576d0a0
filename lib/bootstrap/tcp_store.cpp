#include "bootstrap/tcp_store.hpp"

#include <algorithm>

#include "bootstrap/job_socket.hpp"
#include "net/tcp_state.hpp"

namespace convene::bootstrap {
namespace {

// How long rank 0 tolerates errors, and silence, from a process that holds its port. That process
// may be another group's store that is just closing, or is slow to answer.
constexpr std::chrono::seconds taken_port_timeout(1);
constexpr std::chrono::seconds silent_port_timeout(5);
constexpr std::chrono::milliseconds far_store_timeout(500);
constexpr std::chrono::seconds store_probe_interval(2);
constexpr int store_probes = 5;

/// Returns when it is time to give up on a silent port. It keeps waiting while the port is marked
/// as convene's store, which does not answer while its rank computes.
asio::awaitable<void> wait_for_silent_port(std::uint16_t port) {
  do {
    co_await core::sleep_for(silent_port_timeout);
  } while (has_store_marker(port));
}

/// Adapts `opening` for `core::first_of`. Sets `client` or `thrown`, or neither if it is cancelled.
asio::awaitable<void> store_into(asio::awaitable<store_client> opening,
                                 std::optional<store_client>& client, std::exception_ptr& thrown) {
  try {
    client.emplace(co_await std::move(opening));
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::operation_aborted) thrown = std::current_exception();
  }
}

}  // namespace

tcp_store::tcp_store(core::scope& tasks, const settings& opts, bool is_rank_0, core::logger log)
    : tasks_(tasks),
      settings_(opts),
      is_rank_0_(is_rank_0),
      log_(std::move(log)),
      resolver_(opts.host, opts.port) {}

asio::awaitable<std::unique_ptr<store::connection>> tcp_store::connect() {
  store_client reached = co_await reach();
  auto client = std::make_unique<store_client>(std::move(reached));
  if (!listens_at_) listens_at_ = listening_address(*client);
  client->listening_address = *listens_at_;
  client->is_on_this_host = leads_here_;
  client->has_other_rank_0 = client->is_ours() && !server_ && !settings_.external_store;
  co_return client;
}

std::string tcp_store::where() const {
  if (settings_.job_socket.empty())
    return fmt::format("{} port {}", settings_.host, settings_.port);
  return "the job's socket on this host (ranks of different users or containers need MASTER_ADDR "
         "and MASTER_PORT)";
}

std::string tcp_store::doubt() const {
  if (!server_ || leads_here_) return {};
  return fmt::format("{} is no address of rank 0's host: does MASTER_ADDR lead there?",
                     settings_.host);
}

/// Resolves the host, starts the server if that falls to this rank, and opens a connection.
asio::awaitable<store_client> tcp_store::reach() {
  if (!settings_.job_socket.empty()) co_return co_await reach_job_store();
  delay_ = std::exchange(has_tried_, true) ? "" : "the name is still being looked up";
  endpoints found = co_await resolver_.resolve();
  delay_ = {};
  classify(found);
  const bool is_taken = is_rank_0_ && !settings_.external_store && !server_ && !serve(found);
  const bool is_far = !settings_.external_store && !leads_here_;
  // Use loopback if the name resolves elsewhere but the store is on this host. A Kubernetes Service
  // need not route back to the pod that connects to it, and hides which user has connected.
  const bool is_local = is_rank_0_ || (settings_.is_private() && settings_.on_one_host);
  if (is_far && is_local)
    found.assign(1, net::tcp::endpoint(asio::ip::address_v4::loopback(), settings_.port));
  if (is_taken) co_return co_await open_taken_port(found);
  if (is_far && !is_local && settings_.is_private()) co_return co_await open_far_store(found);
  co_return co_await open_any(found);
}

/// For a rank with no secret whose store seems to be on another host, which will refuse it. It
/// connects anyway, so that rank 0 logs the refusal too, but gives up after `far_store_timeout`.
asio::awaitable<store_client> tcp_store::open_far_store(const endpoints& candidates) {
  far_since_ = std::min(far_since_, core::clock::now());
  std::optional<store_client> client;
  std::exception_ptr thrown;
  co_await core::first_of(store_into(open_any(candidates), client, thrown),
                          core::sleep_for(far_store_timeout));
  if (client) co_return std::move(*client);
  if (thrown && core::clock::now() < far_since_ + far_store_timeout) std::rethrow_exception(thrown);
  throw exception(
      net::refusal_without_secret(fmt::format("{} is another host, which", settings_.host)));
}

/// Sets `leads_here_` and `is_ambiguous_` from the addresses that the host's name resolves to.
void tcp_store::classify(const endpoints& found) {
  const auto own = std::ranges::find_if(found, [](const auto& e) { return is_own(e.address()); });
  leads_here_ = own != found.end();

  if (!leads_here_) {
    is_ambiguous_ = false;
  } else if (is_loopback(own->address())) {
    // Without a secret, listening further admits nobody more, or anybody if `security` is `none`.
    is_ambiguous_ = !settings_.on_one_host && !settings_.secret.empty();
  } else {
    is_ambiguous_ = own->address().is_unspecified() ||
                    std::ranges::any_of(found, [own](const auto& e) { return e != *own; });
  }
}

/// Starts the server. Returns false if the port is taken, perhaps by a launcher's store or another
/// group's, which this group can use.
bool tcp_store::serve(const endpoints& found) {
  const auto own = std::ranges::find_if(found, [](const auto& e) { return is_own(e.address()); });
  const net::tcp::endpoint endpoint = own == found.end() || is_ambiguous_
                                          ? net::tcp::endpoint(any_address(), settings_.port)
                                          : *own;
  // Make the marker first: this process may be stopped as soon as the port is listening.
  core::descriptor marker = make_store_marker(settings_.port);
  try {
    server_.emplace(tasks_, net::listen(endpoint), settings_, log_);
  } catch (const std::system_error& e) {
    if (e.code() == asio::error::address_in_use) return false;
    core::raise(errc::invalid_argument, "rank 0 cannot listen at {} port {} (MASTER_PORT): {}",
                settings_.host, settings_.port, reason_to_retry(e));
  }
  marker_ = std::move(marker);
  if (!marker_) tasks_.spawn(retry_marker());
  note_listener(endpoint.address());
  return true;
}

/// Retries until the marker is free. It was held by another rank 0, which has lost the race for the
/// port or has just closed it.
asio::awaitable<void> tcp_store::retry_marker() {
  core::backoff pause;
  while (!(marker_ = make_store_marker(settings_.port))) co_await pause.wait();
}

asio::awaitable<store_client> tcp_store::open_any(const endpoints& candidates) {
  const std::string whom = fmt::format("the store at {} port {}", settings_.host, settings_.port);
  for (std::size_t i = 0;; ++i) {
    try {
      net::stream_socket socket = co_await net::connect(candidates.at(i), connect_timeout);
      // Waiting for a key sends nothing, so only probes notice a restart of the store's host.
      net::keep_alive(socket.native_handle(), store_probe_interval, store_probes);
      store_client client(std::move(socket));
      delay_ = "what listens there does not answer as a store";
      co_await client.open(settings_.secret, settings_.external_store, whom);
      delay_ = {};
      co_return client;
    } catch (const std::system_error& e) {
      delay_ = {};
      if (i + 1 == candidates.size() || !net::is_from_system(e)) throw;
    }
  }
}

/// For a rank 0 whose port is taken: uses the store there, or fails if the listener is no store.
asio::awaitable<store_client> tcp_store::open_taken_port(const endpoints& candidates) {
  std::optional<store_client> client;
  std::exception_ptr thrown;
  co_await core::first_of(store_into(open_any(candidates), client, thrown),
                          wait_for_silent_port(settings_.port));
  if (client) {
    taken_since_ = core::never;
    co_return std::move(*client);
  }
  if (!thrown) raise_taken("it is silent");
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& e) {
    const std::string reason = reason_to_retry(e);
    taken_since_ = std::min(taken_since_, core::clock::now());
    if (core::clock::now() - taken_since_ >= taken_port_timeout) raise_taken(reason);
    throw;
  }
}

void tcp_store::raise_taken(std::string_view finding) const {
  core::raise(
      errc::invalid_argument,
      "port {} (MASTER_PORT) is taken on rank 0's host, by something that is no store ({}); "
      "choose another",
      settings_.port, finding);
}

asio::awaitable<store_client> tcp_store::reach_job_store() {
  const net::stream_endpoint endpoint = job_socket(settings_.job_socket);
  try {
    if (is_rank_0_ && !server_) server_.emplace(tasks_, net::listen(endpoint), settings_, log_);
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::address_in_use) throw;  // Another of the job's groups serves it.
  }
  leads_here_ = true;
  net::stream_socket socket = co_await net::connect(endpoint, connect_timeout);
  // Any user can bind an abstract name, and so could pose as the store.
  if (!leads_to_this_user(socket)) {
    core::raise(errc::unauthorized,
                "another user holds the socket for this job's store; set MASTER_PORT to a "
                "free port, and CONVENE_SECRET");
  }
  store_client client(std::move(socket));
  co_await client.open(settings_.secret, false, "this job's store");
  co_return client;
}

/// Returns the address of `network_interface`, if that is set. Otherwise returns this rank's end of
/// its connection to the store, or `any_address` if other hosts might be unable to reach that end.
asio::ip::address tcp_store::listening_address(store_client& client) {
  asio::ip::address address = asio::ip::address_v4::loopback();
  if (settings_.job_socket.empty()) address = client.local_address();
  if (!settings_.network_interface.empty()) {
    address = interface_address(settings_.network_interface, address.is_v6());
  } else if (leads_here_ ? is_ambiguous_ && is_own(client.remote_address())
                         : is_loopback(address)) {
    address = any_address();
  }
  note_listener(address);
  return address;
}

void tcp_store::note_listener(const asio::ip::address& address) {
  if (settings_.security != security_kind::none || is_loopback(address) ||
      std::exchange(warned_, true)) {
    return;
  }
  log_(log_level::warning,
       "listening on {} with CONVENE_SECURITY=none, so anyone who can reach it can join the group",
       address.to_string());
}

}  // namespace convene::bootstrap
