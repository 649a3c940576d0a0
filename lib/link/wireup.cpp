#include "link/wireup.hpp"

#include <sys/eventfd.h>

#include "core/random.hpp"

namespace convene::link {
namespace {

// Longer than the kernel's own limit: the bootstrap's timeout is what ends a hopeless attempt.
constexpr auto connect_timeout = std::chrono::hours(1);
// A peer may refuse a connection because a third rank has failed. Waiting this long before blaming
// the peer lets the real cause arrive from the coordinator.
constexpr auto time_to_learn_cause = std::chrono::seconds(1);
// A dropped TCP connection is retried without limit. Shared memory needs a limit, because a peer
// that takes this process for another user's drops it every time.
constexpr int shm_tries = 32;
// How many peers a paced wire-up connects to one after another, at most. With 8 ranks that serve on
// two cores, pacing lowers the p99 of their TCP all-reduces by a third, and makes the join take
// 1.7 times as long.
constexpr int paced_peers_in_a_row = 8;
constexpr std::string_view shared_memory = "shared memory";

/// Whether the listener closed the connection during the handshake, as a full `acceptor` does.
bool was_dropped(const std::system_error& e) noexcept {
  return e.code() == asio::error::eof || e.code() == asio::error::connection_reset ||
         e.code() == asio::error::broken_pipe || e.code() == asio::error::not_connected;
}

}  // namespace

wireup::wireup(core::scope& tasks, wireup_settings settings, core::logger log)
    : tasks_(tasks),
      settings_(settings),
      log_(std::move(log)),
      all_linked_(tasks.executor()),
      linked_(static_cast<std::size_t>(settings_.size)),
      remaining_(settings_.size - 1) {
  linked_[static_cast<std::size_t>(settings_.rank)] = true;
}

std::string wireup::listen(const asio::ip::address& address) {
  core::descriptor listener = net::listen(net::tcp::endpoint(address, 0));
  const net::tcp::endpoint endpoint = net::local_endpoint(listener.get());
  tcp_acceptor_.emplace(tasks_, std::move(listener), log_);
  made_.keepalives.emplace(settings_.liveness);
  log_(log_level::info, "listening at {}", net::to_string(endpoint));
  peer_address self{.host = address.to_string(), .port = endpoint.port(), .socket_name = {}};
  if (settings_.preference != link_kind::tcp) {
    try {
      made_.doorbell =
          core::descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd");
      made_.own_memory = std::make_shared<arena>();
      std::string name =
          fmt::format("convene-{:016x}{:016x}", core::random_value(), core::random_value());
      shm_acceptor_.emplace(tasks_, listen_for_shm(name), log_);
      self.socket_name = std::move(name);
    } catch (const std::system_error& e) {
      log_(log_level::info, "no shared memory: {}", e.what());
    }
  }
  return encode(self);
}

asio::awaitable<connections> wireup::link_all(std::vector<std::string> addresses,
                                              net::credentials credentials,
                                              asio::ip::address store_host) {
  credentials_ = std::move(credentials);
  tcp_acceptor_->open(
      [this](net::acceptor::pending_connection& pending) { return accept_from_tcp(pending); });
  if (shm_acceptor_)
    shm_acceptor_->open(
        [this](net::acceptor::pending_connection& pending) { return accept_from_shm(pending); });
  for (int peer = 0; peer < settings_.rank; ++peer) {
    std::optional<peer_address> where =
        parse_peer_address(addresses[static_cast<std::size_t>(peer)]);
    if (!where) {
      throw exception(
          error(errc::peer_lost, fmt::format("rank {} sent a malformed address", peer), {peer}));
    }
    if (where->host == "::" || where->host == "0.0.0.0") where->host = store_host.to_string();
    uncalled_.push_back(std::move(*where));
  }
  const int at_once =
      settings_.is_paced ? 1 + settings_.size / paced_peers_in_a_row : settings_.rank;
  for (int i = 0; i < at_once; ++i) tasks_.spawn(connect_to_remaining());
  while (remaining_ > 0) co_await all_linked_.wait();
  co_return std::move(made_);
}

std::vector<int> wireup::unlinked() const {
  std::vector<int> peers;
  for (std::size_t peer = 0; peer < linked_.size(); ++peer) {
    if (!linked_[peer]) peers.push_back(static_cast<int>(peer));
  }
  return peers;
}

shm_party wireup::party() const noexcept {
  return {.rank = settings_.rank,
          .doorbell = made_.doorbell.get(),
          .arena = made_.own_memory->descriptor(),
          .capacity = segment::capacity_for(settings_.size),
          .single_copy = settings_.single_copy};
}

net::credentials wireup::credentials_for(int listener, std::string_view kind) const {
  net::credentials own = credentials_;
  own.audience = fmt::format("rank {} by {}", listener, kind);
  return own;
}

/// Whether `peer` is a rank that has yet to connect to this one.
bool wireup::awaits(std::uint64_t peer) const noexcept {
  return std::cmp_greater(peer, settings_.rank) && peer < linked_.size() && !linked_[peer];
}

void wireup::note_link(int peer, std::string_view means) {
  linked_[static_cast<std::size_t>(peer)] = true;
  const bool is_fallback = means != shared_memory && settings_.preference == link_kind::shm;
  log_(is_fallback ? log_level::warning : log_level::info, "linked to rank {} by {}", peer, means);
  if (--remaining_ == 0) all_linked_.notify();
}

/// Finishes an authenticated TCP connection, at either end. The keepalive connection comes first.
asio::awaitable<void> wireup::take_tcp(int peer, net::purpose use, net::secure_stream connection) {
  try {
    if (use == net::purpose::messages && settings_.encrypts) co_await connection.negotiate();
  } catch (const exception& e) {
    // The other end may think that the link is made and never retry, so the whole wire-up fails.
    const std::string action = fmt::format("rank {} cannot link to rank {}", settings_.rank, peer);
    tasks_.end(core::within(action, e.error()));
    co_return;
  }
  if (linked_[static_cast<std::size_t>(peer)]) co_return;
  core::descriptor socket(connection.socket().release());
  const auto id = static_cast<net::keepalives::key>(peer);
  if (use == net::purpose::keepalive) {
    made_.keepalives->drop(id);  // There may be one from an attempt that the peer gave up.
    made_.keepalives->add(id, std::move(socket));
  } else if (made_.keepalives->guard(id, socket.get())) {
    made_.tcp.push_back({peer, std::move(socket), connection.release_tls()});
    note_link(peer, made_.tcp.back().tls ? "TCP, with TLS" : "TCP");
  }
}

asio::awaitable<void> wireup::connect_to_remaining() {
  while (!uncalled_.empty()) {
    peer_address where = std::move(uncalled_.back());
    uncalled_.pop_back();
    co_await connect_to(static_cast<int>(uncalled_.size()), std::move(where));
  }
}

asio::awaitable<void> wireup::connect_to(int peer, peer_address where) {
  if (shm_acceptor_ && !where.socket_name.empty()) {
    const bool shared = co_await connect_shm(peer, where.socket_name);
    if (shared) co_return;
  }
  error cause;
  try {
    const net::tcp::endpoint endpoint(asio::ip::make_address(where.host), where.port);
    co_await connect_tcp(peer, endpoint, net::purpose::keepalive);
    co_await connect_tcp(peer, endpoint, net::purpose::messages);
    co_return;
  } catch (const std::system_error& e) {
    if (!net::is_from_system(e)) throw;
    cause = core::system_failure(fmt::format("rank {} cannot reach rank {} at {} port {}",
                                             settings_.rank, peer, where.host, where.port),
                                 e.code());
  }
  if (cause == errc::limit_exceeded) throw exception(cause);
  co_await core::sleep_for(time_to_learn_cause);
  throw exception(error(errc::peer_lost, std::string(cause.message()), {peer}));
}

/// Returns false if the ranks cannot share memory, so that TCP is tried instead.
asio::awaitable<bool> wireup::connect_shm(int peer, std::string name) {
  const net::credentials own = credentials_for(peer, shared_memory);
  core::backoff pause;
  for (int tries = 1; true; ++tries) {
    try {
      shm_connection link = co_await request_shm(party(), own, peer, name);
      made_.shm.push_back(std::move(link));
      note_link(peer, shared_memory);
      co_return true;
    } catch (const std::system_error& e) {
      if (tasks_.ended()) throw;
      if (!was_dropped(e) || tries == shm_tries) {
        log_(log_level::info, "no shared memory with rank {}: {}", peer, e.what());
        co_return false;
      }
    }
    co_await pause.wait();
  }
}

asio::awaitable<void> wireup::connect_tcp(int peer, net::tcp::endpoint endpoint, net::purpose use) {
  const net::credentials own = credentials_for(peer, "TCP");
  const net::identity self{use, static_cast<std::uint64_t>(settings_.rank)};
  core::backoff pause;
  while (true) {
    try {
      net::stream_socket socket = co_await net::connect(endpoint, connect_timeout);
      std::string key = co_await net::authenticate(socket, own, self, fmt::format("rank {}", peer));
      net::secure_stream connection(std::move(socket), net::tls_session::role::client,
                                    std::move(key));
      co_await take_tcp(peer, use, std::move(connection));
      co_return;
    } catch (const std::system_error& e) {
      if (!was_dropped(e)) throw;
    }
    co_await pause.wait();
  }
}

asio::awaitable<void> wireup::accept_from_tcp(net::acceptor::pending_connection& pending) {
  const net::credentials own = credentials_for(settings_.rank, "TCP");
  const net::handshake proved = co_await pending.challenge(own);
  const net::identity who = proved.caller();
  if (!awaits(who.caller)) co_return;
  net::secure_stream connection(pending.admit(), net::tls_session::role::server,
                                proved.session_key());
  co_await take_tcp(static_cast<int>(who.caller), who.use, std::move(connection));
}

asio::awaitable<void> wireup::accept_from_shm(net::acceptor::pending_connection& pending) {
  if (remaining_ == 0) co_return;  // `link_all` has moved the doorbell and the arena out.
  const net::credentials own = credentials_for(settings_.rank, shared_memory);
  try {
    shm_connection link = co_await accept_shm(party(), own, pending);
    if (!awaits(static_cast<std::uint64_t>(link.peer))) co_return;
    note_link(link.peer, shared_memory);
    made_.shm.push_back(std::move(link));
  } catch (const exception& e) {
    log_(log_level::info, "no shared memory with a connecting process: {}", e.what());
  }
}

}  // namespace convene::link
