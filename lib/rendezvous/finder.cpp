#include "rendezvous/finder.hpp"

#include "core/random.hpp"
#include "rendezvous/addresses.hpp"
#include "rendezvous/job_socket.hpp"

namespace convene::rendezvous {
namespace {

using namespace std::chrono_literals;

// An address may be stale and its host gone, so dialling gives up long before the meeting does.
constexpr auto dial_patience = 4s;
// A new rank 0 takes the place of one that does not answer within this.
constexpr auto patience_with_predecessor = 2s;
// The store or coordinator that refuses us may be another group's, and just about to close.
constexpr auto patience_with_refusal = 300ms;
constexpr auto notice_check_interval = 250ms;
constexpr auto store_probe_interval = 2s;
constexpr int store_probes = 5;

/// For a `catch` block: a failed connection is worth another try; our own errors are final, as is
/// running out of something.
std::string reason_to_retry(const std::system_error& e) {
  if (!core::is_from_system(e) || core::system_failure({}, e.code()) == errc::limit_exceeded) throw;
  return e.code().message();
}

asio::awaitable<void> then_end(asio::awaitable<void> task, core::scope& race) {
  co_await std::move(task);
  race.end();
}

/// Runs both until one ends, and cancels the other.
asio::awaitable<void> first_of(asio::awaitable<void> one, asio::awaitable<void> other) {
  core::scope race(co_await asio::this_coro::executor);
  race.spawn(then_end(std::move(one), race));
  race.spawn(then_end(std::move(other), race));
  const error cause = co_await race.join();
  if (cause) throw exception(cause);
}

}  // namespace

finder::finder(core::scope& tasks, meeting_place place, member self, advertiser advertise,
               core::logger log)
    : tasks_(tasks),
      place_(std::move(place)),
      key_("convene/" + place_.name),
      self_(std::move(self)),
      advertise_(std::move(advertise)),
      log_(std::move(log)) {}

asio::awaitable<admission> finder::find() {
  tasks_.spawn(watch(lifelines_.emplace(place_.liveness)));
  core::time_point give_up = core::never;
  core::backoff pause;
  while (true) {
    try {
      co_await try_store();
    } catch (const std::system_error& e) {
      if (e.code() != errc::unauthorized) {
        obstacle_ = fmt::format("no store answers there ({})", reason_to_retry(e));
      } else {
        if (core::clock::now() >= give_up) throw;
        give_up = std::min(give_up, core::clock::now() + patience_with_refusal);
        obstacle_ = e.what();
      }
    }
    if (found_) co_return std::move(*found_);
    co_await pause.wait();
  }
}

std::string finder::whereabouts() const {
  const std::string place = place_.job.empty()
                                ? fmt::format("{} port {}", place_.host, place_.port)
                                : "the job's socket on this host (ranks of different users or "
                                  "containers need MASTER_ADDR and MASTER_PORT)";
  return obstacle_.empty() ? place : fmt::format("{}: {}", place, obstacle_);
}

void finder::note_listener(const asio::ip::address& address) {
  if (!place_.secret.empty() || is_loopback(address) || std::exchange(warned_, true)) return;
  log_(log_level::warning,
       "listening on {} without a secret, so anyone who can reach it can join the group; set "
       "CONVENE_SECRET to the same long random value on every rank",
       address.to_string());
}

/// Does nothing if the port is taken: by a launcher's store or another group's, which will do.
void finder::host_store(const std::vector<core::tcp::endpoint>& endpoints) {
  std::error_code refusal;
  for (const core::tcp::endpoint& endpoint : endpoints) {
    try {
      store_.emplace(tasks_, core::listen(endpoint), place_.secret, log_);
      return note_listener(endpoint.address());
    } catch (const std::system_error& e) {
      refusal = e.code();
      reason_to_retry(e);
      if (refusal == asio::error::address_in_use) return;
    }
  }
  core::raise(errc::invalid_argument,
              "rank 0 cannot listen at {} port {}: {}; host (MASTER_ADDR) and port (MASTER_PORT) "
              "must be rank 0's own",
              place_.host, place_.port, refusal.message());
}

asio::awaitable<store_client> finder::reach_job_store() {
  const core::stream_endpoint endpoint = job_socket(place_.job);
  try {
    if (self_.rank == 0 && !store_)
      store_.emplace(tasks_, core::listen(endpoint), place_.secret, log_);
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::address_in_use) throw;  // Another of the job's groups serves it.
  }
  core::stream socket = co_await core::dial(endpoint, dial_patience);
  if (leads_to_another_user(socket)) {
    core::raise(errc::unauthorized,
                "another user holds the socket at which this job would meet; set MASTER_PORT to a "
                "free port, and CONVENE_SECRET");
  }
  store_client store(std::move(socket));
  co_await store.open(place_.secret, false, "this job's store");
  co_return store;
}

asio::awaitable<store_client> finder::reach_store() {
  if (!place_.job.empty()) co_return co_await reach_job_store();
  const bool first_try = obstacle_.empty();
  if (first_try) obstacle_ = "the name is still being looked up";
  const auto endpoints = co_await resolve(place_.host, place_.port);
  if (first_try) obstacle_.clear();
  if (self_.rank == 0 && !place_.external_store && !store_) host_store(endpoints);
  const std::string whom = fmt::format("the store at {} port {}", place_.host, place_.port);
  for (std::size_t i = 0;; ++i) {
    try {
      core::stream socket = co_await core::dial(endpoints.at(i), dial_patience);
      // A wait for the key is silent, and would outlast a restart of the store's host.
      core::keep_alive(socket.native_handle(), store_probe_interval, store_probes);
      store_client store(std::move(socket));
      obstacle_ = "what listens there does not answer as a store";
      co_await store.open(place_.secret, place_.external_store, whom);
      co_return store;
    } catch (const std::system_error& e) {
      if (i + 1 == endpoints.size() || !core::is_from_system(e)) throw;
    }
  }
}

asio::ip::address finder::own_address(store_client& store) const {
  asio::ip::address routed = asio::ip::address_v4::loopback();
  if (place_.job.empty()) routed = store.local_address();
  if (place_.network_interface.empty()) return routed;
  return interface_address(place_.network_interface, routed.is_v6());
}

asio::awaitable<void> finder::try_store() {
  store_client store = co_await reach_store();
  const asio::ip::address address = own_address(store);
  if (self_.address.empty()) {
    note_listener(address);
    self_.address = advertise_(address);
  }

  obstacle_ = fmt::format("the store there has no live group named \"{}\"", place_.name);
  if (self_.rank == 0) {
    // If another process is rank 0 of this attempt, joining it is what tells both.
    const std::string text = co_await store.peek(key_);
    co_await try_coordinator(text, core::sleep_for(patience_with_predecessor));
    if (!found_) co_await lead(std::move(store), address, text);
    co_return;
  }
  core::backoff pause;
  while (true) {
    const std::string text = co_await store.get(key_);
    co_await try_coordinator(text, until_replaced(store, text));
    if (found_) co_return;
    co_await pause.wait();
  }
}

asio::awaitable<void> finder::lead(store_client store, asio::ip::address address,
                                   std::string replaced) {
  if (!coordinator_) {
    core::descriptor listener = core::listen(core::tcp::endpoint(address, 0));
    const notice own{address.to_string(), core::local_endpoint(listener.get()).port(),
                     core::random_value(), place_.attempt};
    own_notice_ = encode(own);
    coordinator_.emplace(tasks_, std::move(listener), self_, credentials_for(own, place_.secret),
                         place_.liveness, log_);
  }
  const bool published = co_await store.compare_set(key_, replaced, own_notice_);
  if (!published) co_return;
  co_await store.set(key_, own_notice_);  // Unlike compare_set, it wakes PyTorch's waiters.
  tasks_.spawn(keep_published(std::move(store)));
  core::backoff pause;
  while (true) {
    co_await try_coordinator(own_notice_, core::sleep_for(std::chrono::nanoseconds::max()));
    if (found_) co_return;
    co_await pause.wait();
  }
}

/// The store may be another group's, and vanish when that has formed. And another rank 0 may
/// overwrite the notice.
asio::awaitable<void> finder::keep_published(store_client store) {
  bool connected = true;
  core::backoff pause;
  while (!all_found_) {
    try {
      if (!std::exchange(connected, false)) store = co_await reach_store();
      const std::string text = co_await store.peek(key_);
      const std::optional<notice> current = parse_notice(text);
      if (all_found_) break;
      if (!current || current->attempt < place_.attempt) {
        co_await store.set(key_, own_notice_);
      } else if (text != own_notice_) {
        if (current->attempt > place_.attempt) raise_superseded(*current);
        throw exception(rival_claims(0));
      }
      connected = true;
    } catch (const std::system_error& e) {
      if (!all_found_) reason_to_retry(e);
    }
    if (connected) {
      co_await core::sleep_for(notice_check_interval);
    } else {
      co_await pause.wait();
    }
  }
}

/// Sets `found_` if the coordinator that `text` describes answers before `patience` ends.
asio::awaitable<void> finder::try_coordinator(std::string text, asio::awaitable<void> patience) {
  const std::optional<notice> where = parse_notice(text);
  if (!where) co_return;
  if (where->attempt < place_.attempt) {
    obstacle_ = fmt::format("the store there knows only of attempt {}, and this is attempt {}",
                            where->attempt, place_.attempt);
    co_return;
  }
  note_silence(*where, "it is silent");
  std::optional<core::stream> socket;
  co_await first_of(knock(*where, socket), std::move(patience));
  if (!socket) co_return;
  if (where->attempt > place_.attempt) raise_superseded(*where);

  const std::string hello = encode(message{.type = message_type::hello, .who = self_});
  try {
    // Without a lifeline, the coordinator has ended since it answered.
    if (!lifelines_->guard(ticket_, socket->native_handle())) co_return;
    co_await core::write_all(*socket, hello);
    message first = co_await read_message(*socket, self_.version, 0);
    found_ = admission{std::move(*socket), where->meeting, std::move(first)};
    log_(log_level::info, "rank 0 has answered");
  } catch (const std::system_error& e) {
    lifelines_->drop(ticket_);
    note_silence(*where, reason_to_retry(e));
  }
}

/// Makes a lifeline and a connection. It commits this rank to nothing, so it may be cancelled.
asio::awaitable<void> finder::knock(const notice& where, std::optional<core::stream>& socket) {
  lifelines_->drop(std::exchange(ticket_, core::random_value()));
  const core::credentials own = credentials_for(where, place_.secret);
  try {
    const core::tcp::endpoint endpoint(asio::ip::make_address(where.host), where.port);
    const std::string whom = "rank 0 at " + core::to_string(endpoint);
    for (const core::purpose use : {core::purpose::lifeline, core::purpose::messages}) {
      core::stream made = co_await core::dial(endpoint, dial_patience);
      const core::introduction self{use, ticket_};
      co_await core::introduce(made, own, self, whom);
      if (use == core::purpose::lifeline) {
        lifelines_->add(ticket_, core::descriptor(made.release()));
      } else {
        socket.emplace(std::move(made));
      }
    }
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::operation_aborted) note_silence(where, reason_to_retry(e));
  }
}

/// No clock can tell a stale address that is silent from a live coordinator that is busy.
asio::awaitable<void> finder::until_replaced(store_client& store, std::string text) {
  for (std::string current = text; current == text;) {
    co_await core::sleep_for(notice_check_interval);
    try {
      current = co_await store.peek(key_);
    } catch (const std::system_error& e) {
      store.close();  // A reply may be outstanding.
      reason_to_retry(e);
      co_return;
    }
  }
}

void finder::note_silence(const notice& where, std::string_view reason) {
  obstacle_ =
      fmt::format("the store there says that rank 0 is at {} port {}, which does not answer ({})",
                  where.host, where.port, reason);
}

void finder::raise_superseded(const notice& newer) const {
  core::raise(errc::unauthorized,
              "rank {} belongs to attempt {}, but the group has been restarted as attempt {} "
              "(CONVENE_ATTEMPT, or the launcher's restart count)",
              self_.rank, place_.attempt, newer.attempt);
}

}  // namespace convene::rendezvous
