#include "rendezvous/finder.hpp"

#include "core/random.hpp"

namespace convene::rendezvous {
namespace {

using namespace std::chrono_literals;

// A new rank 0 takes the place of one that does not answer within this.
constexpr auto patience_with_predecessor = 2s;
// The store or coordinator that refuses us may be another group's, and just about to close.
constexpr auto patience_with_refusal = 300ms;
constexpr auto notice_check_interval = 250ms;

}  // namespace

finder::finder(core::scope& tasks, meeting_place place, member self, advertiser advertise,
               core::logger log)
    : tasks_(tasks),
      place_(std::move(place)),
      key_(key_of(place_)),
      self_(std::move(self)),
      advertise_(std::move(advertise)),
      log_(std::move(log)),
      locator_(tasks, place_, self_.rank == 0, log_) {}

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
  const std::string place = place_.job_socket.empty()
                                ? fmt::format("{} port {}", place_.host, place_.port)
                                : "the job's socket on this host (ranks of different users or "
                                  "containers need MASTER_ADDR and MASTER_PORT)";
  const std::string_view obstacle = locator_.delay().empty() ? obstacle_ : locator_.delay();
  return obstacle.empty() ? place : fmt::format("{}: {}", place, obstacle);
}

std::string finder::doubt() const {
  if (locator_.is_behind_proxy()) {
    return fmt::format(" ({} is no address of rank 0's host: does MASTER_ADDR lead there?)",
                       place_.host);
  }
  if (!place_.is_private() || place_.on_one_host) return {};
  return fmt::format(" ({})", core::rule_without_secret);
}

asio::awaitable<void> finder::try_store() {
  store_client store = co_await locator_.reach();
  const asio::ip::address address = locator_.listening_address(store);
  if (place_.job_socket.empty()) store_host_ = co_await store.host_address();
  if (self_.address.empty()) self_.address = advertise_(address);
  obstacle_ = fmt::format("the store there has no live group named \"{}\"{}", place_.name,
                          place_.job.empty() ? "" : fmt::format(" of the job \"{}\"", place_.job));
  if (self_.rank == 0) {
    // If another process is rank 0 of this attempt, joining it is what tells both.
    const std::string text = co_await store.peek(key_);
    co_await try_coordinator(text, core::sleep_for(patience_with_predecessor));
    const bool is_anothers = store.is_ours() && !locator_.serves() && !place_.external_store;
    if (rank_0_is_silent_ && is_anothers && place_.job.empty()) throw exception(rival_claims(0));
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
    const std::string& secret = place_.is_private()
                                    ? secret_server_.emplace(tasks_, own.meeting, log_).secret()
                                    : place_.secret;
    coordinator_.emplace(tasks_, std::move(listener), self_, credentials_for(place_, own, secret),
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
      if (!std::exchange(connected, false)) store = co_await locator_.reach();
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
  rank_0_is_silent_ = false;
  const std::optional<notice> where = parse_notice(text);
  if (!where) co_return;
  if (where->attempt < place_.attempt) {
    obstacle_ = fmt::format("the store there knows only of attempt {}, and this is attempt {}",
                            where->attempt, place_.attempt);
    co_return;
  }
  note_silence(*where, "it is silent");
  std::optional<admission> made;
  co_await core::first_of(knock(*where, made), std::move(patience));
  if (!made) {
    refuse_if_out_of_reach(*where);
    co_return;
  }
  if (where->attempt > place_.attempt) raise_superseded(*where);

  try {
    // Without a lifeline, the coordinator has ended since it answered.
    if (!lifelines_->guard(ticket_, made->connection.socket().native_handle())) co_return;
    made->first = co_await introduce_self(made->connection);
    found_ = std::move(made);
    log_(log_level::info, "rank 0 has answered");
  } catch (const std::system_error& e) {
    lifelines_->drop(ticket_);
    note_silence(*where, reason_to_retry(e));
  }
}

/// Returns the start of the coordinator's story, or its reason to refuse.
asio::awaitable<message> finder::introduce_self(core::secure_stream& connection) {
  connection.write(encode(message{.type = message_type::hello, .who = self_}));
  co_await connection.flush();
  const message answer = co_await read_answer_to_hello(connection, self_.version);
  if (answer.type == message_type::failed) co_return answer;
  if (self_.security == security_kind::encrypt) co_await connection.negotiate();
  connection.write(encode(message{.type = message_type::joined, .who = self_}));
  co_await connection.flush();
  co_return co_await read_message(connection, self_.version, 0);
}

/// Makes a lifeline and a connection. It commits this rank to nothing, so it may be cancelled.
asio::awaitable<void> finder::knock(const notice& where, std::optional<admission>& made) {
  lifelines_->drop(std::exchange(ticket_, core::random_value()));
  try {
    std::string secret = place_.secret;
    if (place_.is_private()) secret = co_await fetch_secret(where.meeting);
    const core::credentials own = credentials_for(place_, where, std::move(secret));
    const asio::ip::address host = asio::ip::make_address(where.host);
    const core::tcp::endpoint endpoint(host.is_unspecified() ? store_host_ : host, where.port);
    const std::string whom = "rank 0 at " + core::to_string(endpoint);
    for (const core::purpose use : {core::purpose::lifeline, core::purpose::messages}) {
      core::stream socket = co_await core::dial(endpoint, dial_patience);
      const core::introduction self{use, ticket_};
      std::string key = co_await core::introduce(socket, own, self, whom);
      if (use == core::purpose::lifeline) {
        lifelines_->add(ticket_, core::descriptor(socket.release()));
      } else {
        made = admission{
            {std::move(socket), core::tls_session::role::client, std::move(key)}, own, {}};
      }
    }
  } catch (const std::system_error& e) {
    rank_0_is_silent_ = e.code() == asio::error::operation_aborted;
    if (!rank_0_is_silent_) note_silence(where, reason_to_retry(e));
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

/// Without a secret, a rank 0 that knows its host as loopback listens only there, and so cannot
/// refuse a rank from elsewhere itself.
void finder::refuse_if_out_of_reach(const notice& where) const {
  asio::error_code is_malformed;
  const bool is_on_loopback = is_loopback(asio::ip::make_address(where.host, is_malformed));
  if (place_.is_private() && is_on_loopback && self_.rank != 0 && !rank_0_is_silent_ &&
      !place_.on_one_host && !locator_.leads_here()) {
    throw exception(core::refusal_without_secret("rank 0 is on another host, and"));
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
