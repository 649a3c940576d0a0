#include "bootstrap/discovery.hpp"

#include "bootstrap/addresses.hpp"
#include "core/random.hpp"

namespace convene::bootstrap {
namespace {

using namespace std::chrono_literals;

// A new rank 0 replaces a published coordinator that does not answer within this time.
constexpr auto predecessor_timeout = 2s;
// How long a refusal is retried: it may come from another group that is just about to close.
constexpr auto refusal_timeout = 300ms;
constexpr auto address_check_interval = 250ms;

}  // namespace

discovery::discovery(core::scope& tasks, store& shared, settings opts, member self,
                     advertiser advertise, core::logger log)
    : tasks_(tasks),
      settings_(std::move(opts)),
      key_(key_of(settings_)),
      self_(std::move(self)),
      advertise_(std::move(advertise)),
      log_(std::move(log)),
      store_(shared) {}

asio::awaitable<coordinator_connection> discovery::find() {
  tasks_.spawn(watch(keepalives_.emplace(settings_.liveness)));
  core::time_point deadline = core::never;
  core::backoff pause;
  while (true) {
    try {
      co_await try_store();
    } catch (const std::system_error& e) {
      if (e.code() != errc::unauthorized) {
        why_not_found_ = fmt::format("no store answers there ({})", reason_to_retry(e));
      } else {
        if (core::clock::now() >= deadline) throw;
        deadline = std::min(deadline, core::clock::now() + refusal_timeout);
        why_not_found_ = e.what();
      }
    }
    if (found_) co_return std::move(*found_);
    co_await pause.wait();
  }
}

std::string discovery::status() const {
  const std::string_view reason = store_.delay().empty() ? why_not_found_ : store_.delay();
  return reason.empty() ? store_.where() : fmt::format("{}: {}", store_.where(), reason);
}

std::string discovery::hint() const {
  if (const std::string doubt = store_.doubt(); !doubt.empty()) return fmt::format(" ({})", doubt);
  if (!settings_.is_private() || settings_.on_one_host) return {};
  return fmt::format(" ({})", net::rule_without_secret);
}

/// One attempt, on a new connection to the store. Sets `found_` if it succeeds.
asio::awaitable<void> discovery::try_store() {
  std::unique_ptr<store::connection> client = co_await store_.connect();
  store_host_ = co_await client->store_host();
  store_is_on_this_host_ = client->is_on_this_host;
  if (self_.address.empty()) self_.address = advertise_(client->listening_address);
  why_not_found_ =
      fmt::format("the store there has no live group named \"{}\"{}", settings_.name,
                  settings_.job.empty() ? "" : fmt::format(" of the job \"{}\"", settings_.job));
  if (self_.rank == 0) {
    // If another process is rank 0 of this attempt, joining its coordinator fails both processes.
    const std::string text = co_await client->peek(key_);
    co_await try_coordinator(text, core::sleep_for(predecessor_timeout));
    if (rank_0_is_silent_ && client->has_other_rank_0 && settings_.job.empty())
      throw exception(duplicate_rank(0));
    if (!found_) co_await lead(std::move(client), text);
    co_return;
  }
  core::backoff pause;
  while (true) {
    const std::string text = co_await client->get(key_);
    co_await try_coordinator(text, until_replaced(*client, text));
    if (found_) co_return;
    co_await pause.wait();
  }
}

/// On rank 0: starts the coordinator, publishes its address in place of the value `replaced`, and
/// connects to it. Returns without `found_` if another process has changed the key first.
asio::awaitable<void> discovery::lead(std::unique_ptr<store::connection> client,
                                      std::string replaced) {
  if (!coordinator_) {
    const asio::ip::address& address = client->listening_address;
    core::descriptor listener = net::listen(net::tcp::endpoint(address, 0));
    const coordinator_address own{address.to_string(), net::local_endpoint(listener.get()).port(),
                                  core::random_value(), settings_.attempt};
    own_address_ = encode(own);
    const std::string& secret =
        settings_.is_private() ? secret_server_.emplace(tasks_, own.bootstrap_id, log_).secret()
                               : settings_.secret;
    coordinator_.emplace(tasks_, std::move(listener), self_,
                         credentials_for(settings_, own, secret), settings_.liveness, log_);
  }
  const bool published = co_await client->compare_set(key_, replaced, own_address_);
  if (!published) co_return;
  co_await client->set(key_, own_address_);  // Unlike compare_set, it wakes PyTorch's waiters.
  tasks_.spawn(keep_published(std::move(client)));
  core::backoff pause;
  while (true) {
    co_await try_coordinator(own_address_, core::sleep_for(std::chrono::nanoseconds::max()));
    if (found_) co_return;
    co_await pause.wait();
  }
}

/// Keeps rank 0's address in the store until all ranks have joined. The store may be another
/// group's, and vanish when that group has formed. Another rank 0 may also overwrite the address.
asio::awaitable<void> discovery::keep_published(std::unique_ptr<store::connection> client) {
  bool connected = true;
  core::backoff pause;
  while (!all_found_) {
    try {
      if (!std::exchange(connected, false)) client = co_await store_.connect();
      const std::string text = co_await client->peek(key_);
      const std::optional<coordinator_address> current = parse_coordinator_address(text);
      if (all_found_) break;
      if (!current || current->attempt < settings_.attempt) {
        co_await client->set(key_, own_address_);
      } else if (text != own_address_) {
        if (current->attempt > settings_.attempt) raise_superseded(*current);
        throw exception(duplicate_rank(0));
      }
      connected = true;
    } catch (const std::system_error& e) {
      if (!all_found_) reason_to_retry(e);  // Rethrows an error that is final.
    }
    if (connected) {
      co_await core::sleep_for(address_check_interval);
    } else {
      co_await pause.wait();
    }
  }
}

/// Sets `found_` if the coordinator that `text` describes answers before `limit` ends.
asio::awaitable<void> discovery::try_coordinator(std::string text, asio::awaitable<void> limit) {
  rank_0_is_silent_ = false;
  const std::optional<coordinator_address> where = parse_coordinator_address(text);
  if (!where) co_return;
  if (where->attempt < settings_.attempt) {
    why_not_found_ = fmt::format("the store there knows only of attempt {}, and this is attempt {}",
                                 where->attempt, settings_.attempt);
    co_return;
  }
  note_silence(*where, "it is silent");
  std::optional<coordinator_connection> made;
  co_await core::first_of(connect_to(*where, made), std::move(limit));
  if (!made) {
    fail_if_out_of_reach(*where);
    co_return;
  }
  if (where->attempt > settings_.attempt) raise_superseded(*where);

  try {
    // If the keepalive connection is gone, the coordinator has ended since it answered.
    if (!keepalives_->guard(keepalive_key_, made->connection.socket().native_handle())) co_return;
    made->first = co_await send_hello(made->connection);
    found_ = std::move(made);
    log_(log_level::info, "rank 0 has answered");
  } catch (const std::system_error& e) {
    keepalives_->drop(keepalive_key_);
    note_silence(*where, reason_to_retry(e));
  }
}

/// Returns the first event of the coordinator's log, or its reason to refuse this rank.
asio::awaitable<message> discovery::send_hello(net::secure_stream& connection) {
  connection.write(encode(message{.type = message_type::hello, .who = self_}));
  co_await connection.flush();
  const message answer = co_await read_answer_to_hello(connection, self_.version);
  if (answer.type == message_type::failed) co_return answer;
  if (self_.security == security_kind::encrypt) co_await connection.negotiate();
  connection.write(encode(message{.type = message_type::joined, .who = self_}));
  co_await connection.flush();
  co_return co_await read_message(connection, self_.version, 0);
}

/// Opens and authenticates the keepalive connection and the one for messages, and sets `made` on
/// success. This rank has not joined at that point, so the coroutine may be cancelled.
asio::awaitable<void> discovery::connect_to(const coordinator_address& where,
                                            std::optional<coordinator_connection>& made) {
  keepalives_->drop(std::exchange(keepalive_key_, core::random_value()));
  try {
    std::string secret = settings_.secret;
    if (settings_.is_private()) secret = co_await fetch_secret(where.bootstrap_id);
    const net::credentials own = credentials_for(settings_, where, std::move(secret));
    const asio::ip::address host = asio::ip::make_address(where.host);
    const net::tcp::endpoint endpoint(host.is_unspecified() ? store_host_ : host, where.port);
    const std::string whom = "rank 0 at " + net::to_string(endpoint);
    for (const net::purpose use : {net::purpose::keepalive, net::purpose::messages}) {
      net::stream_socket socket = co_await net::connect(endpoint, connect_timeout);
      const net::identity self{use, keepalive_key_};
      std::string key = co_await net::authenticate(socket, own, self, whom);
      if (use == net::purpose::keepalive) {
        keepalives_->add(keepalive_key_, core::descriptor(socket.release()));
      } else {
        made = coordinator_connection{
            {std::move(socket), net::tls_session::role::client, std::move(key)}, own, {}};
      }
    }
  } catch (const std::system_error& e) {
    rank_0_is_silent_ = e.code() == asio::error::operation_aborted;
    if (!rank_0_is_silent_) note_silence(where, reason_to_retry(e));
  }
}

/// Returns when the key's value is no longer `text`, or the store has failed. This replaces a
/// timeout, which could not tell a stale address that is silent from a coordinator that is busy.
asio::awaitable<void> discovery::until_replaced(store::connection& client, std::string text) {
  for (std::string current = text; current == text;) {
    co_await core::sleep_for(address_check_interval);
    try {
      current = co_await client.peek(key_);
    } catch (const std::system_error& e) {
      client.close();  // A reply may be outstanding.
      reason_to_retry(e);
      co_return;
    }
  }
}

/// Throws `unauthorized` on rank 0's behalf. Without a secret, a rank 0 whose host name resolves to
/// loopback listens only there, so it never sees a rank from another host to refuse it.
void discovery::fail_if_out_of_reach(const coordinator_address& where) const {
  asio::error_code is_malformed;
  const bool is_on_loopback = is_loopback(asio::ip::make_address(where.host, is_malformed));
  if (settings_.is_private() && is_on_loopback && self_.rank != 0 && !rank_0_is_silent_ &&
      !settings_.on_one_host && !store_is_on_this_host_) {
    throw exception(net::refusal_without_secret("rank 0 is on another host, and"));
  }
}

void discovery::note_silence(const coordinator_address& where, std::string_view reason) {
  why_not_found_ =
      fmt::format("the store there says that rank 0 is at {} port {}, which does not answer ({})",
                  where.host, where.port, reason);
}

void discovery::raise_superseded(const coordinator_address& newer) const {
  core::raise(errc::unauthorized,
              "rank {} belongs to attempt {}, but the group has been restarted as attempt {} "
              "(CONVENE_ATTEMPT, or the launcher's restart count)",
              self_.rank, settings_.attempt, newer.attempt);
}

}  // namespace convene::bootstrap
