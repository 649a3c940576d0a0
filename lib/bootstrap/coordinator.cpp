#include "bootstrap/coordinator.hpp"

#include <algorithm>

#include "bootstrap/environment.hpp"
#include "core/failure.hpp"
#include "net/tcp_state.hpp"

namespace convene::bootstrap {
namespace {

// After a failure the coordinator stays up briefly, so that late ranks get the error and not a
// timeout. That delays rank 0's own error, so the time is shorter after a loss, which must be
// reported within a second.
constexpr auto linger_after_mismatch = std::chrono::seconds(2);
constexpr auto linger_after_loss = std::chrono::milliseconds(250);
constexpr auto delivery_timeout = std::chrono::seconds(5);

template <class T>
error differ(std::string_view what, const member& self, const T& ours, const member& newcomer,
             const T& theirs) {
  return error(errc::mismatch,
               fmt::format("rank {} has {}{}, but rank {} has {}{}", self.rank, what, ours,
                           newcomer.rank, what, theirs),
               {self.rank, newcomer.rank});
}

}  // namespace

error duplicate_rank(int rank) {
  return error(errc::mismatch,
               fmt::format("two processes both claim to be rank {}; if another job uses this port, "
                           "give each its own MASTER_PORT or CONVENE_JOB",
                           rank),
               {rank});
}

coordinator::coordinator(core::scope& tasks, core::descriptor listener, member self,
                         net::credentials required, std::chrono::nanoseconds liveness,
                         const core::logger& log)
    : tasks_(tasks),
      self_(std::move(self)),
      required_(std::move(required)),
      changed_(tasks.executor()),
      keepalives_(liveness),
      refusals_(log),
      acceptor_(tasks, std::move(listener), log),
      joined_(static_cast<std::size_t>(self_.size)),
      expected_(self_.size) {
  tasks_.spawn(watch(keepalives_));
  acceptor_.open([this](net::acceptor::pending_connection& pending) { return serve(pending); });
}

/// Authenticates a new connection. Each rank makes two: a keepalive one, then one for messages.
asio::awaitable<void> coordinator::serve(net::acceptor::pending_connection& pending) {
  std::optional<net::handshake> proved;
  try {
    proved = co_await pending.challenge(required_);
  } catch (const exception& e) {
    if (e.code() == errc::unauthorized && required_.is_made_up) refusals_.note(pending.socket());
    throw;
  }
  const net::identity who = proved->caller();
  if (who.use == net::purpose::keepalive) {
    keepalives_.add(who.caller, core::descriptor(pending.admit().release()));
    co_return;
  }
  message hello;
  try {
    hello = co_await read_message(pending.socket(), self_.version, -1);
  } catch (const exception&) {
    net::raise_protocol_error();  // The sender has not joined, so only its connection fails.
  }
  // A rank that is already forming its next group is dropped, and will connect again.
  if (hello.type != message_type::hello || linked_ == self_.size) co_return;
  net::stream_socket socket = pending.admit();
  if (const error cause = check_hello(hello.who)) {
    claimed_ranks_.insert(hello.who.rank);
    net::write_now(socket, encode(message{.type = message_type::failed, .cause = cause}));
    fail(cause);
    co_return;
  }
  if (!keepalives_.guard(who.caller, socket.native_handle())) co_return;

  clients_.push_back(
      {.connection = {std::move(socket), net::tls_session::role::server, proved->session_key()},
       .keepalive_key = who.caller,
       .rank = hello.who.rank});
  claimed_ranks_.insert(hello.who.rank);
  tasks_.spawn(read_from(clients_.back()));
}

/// Answers a client's `hello`, negotiates TLS, and reads its `joined`.
asio::awaitable<void> coordinator::welcome(client& c) {
  c.connection.write(encode(message{.type = message_type::welcome}));
  if (self_.security == security_kind::encrypt) co_await c.connection.negotiate();
  const message event = co_await read_message(c.connection, self_.version, c.rank);
  if (event.type != message_type::joined || event.who.rank != c.rank)
    throw exception(event.type == message_type::failed ? event.cause : malformed_message(c.rank));
  if (linked_ == self_.size) {  // The group has formed meanwhile, so this is a duplicate rank.
    c.connection.write(
        encode(message{.type = message_type::failed, .cause = duplicate_rank(c.rank)}));
    throw exception(duplicate_rank(c.rank));
  }
  c.has_joined = true;
  tasks_.spawn(write_to(c));
  if (const error cause = admit(event.who)) fail(cause);
}

asio::awaitable<void> coordinator::read_from(client& c) {
  try {
    co_await welcome(c);
    while (true) {
      const message event = co_await read_message(c.connection, self_.version, c.rank);
      on_message(c, event);
    }
  } catch (const std::system_error& e) {
    if (tasks_.ended()) co_return;
    c.gone = net::is_from_system(e) || !c.has_joined;
    if (!net::is_from_system(e)) co_return fail(core::to_error(std::current_exception()));
  }
  changed_.notify();
  if (ended_) co_return;
  const error loss = co_await loss_of(c.rank, 0, keepalives_, c.keepalive_key);
  fail(loss);
}

error coordinator::check_hello(const member& newcomer) const {
  if (newcomer.version != self_.version) {
    return differ("protocol version ", self_, self_.version, newcomer, newcomer.version);
  }
  if (newcomer.security == self_.security) return {};
  return differ("CONVENE_SECURITY=", self_, keyword_of(self_.security), newcomer,
                keyword_of(newcomer.security));
}

error coordinator::admit(const member& newcomer) {
  expected_ = std::max(expected_, newcomer.size);
  if (newcomer.size != self_.size || newcomer.rank < 0 || newcomer.rank >= self_.size) {
    return differ("a group size of ", self_, self_.size, newcomer, newcomer.size);
  }
  if (newcomer.terms != self_.terms)
    return differ("", self_, self_.terms, newcomer, newcomer.terms);
  if (joined_[static_cast<std::size_t>(newcomer.rank)]) return duplicate_rank(newcomer.rank);
  joined_[static_cast<std::size_t>(newcomer.rank)] = true;
  add_to_log({.type = message_type::joined, .who = newcomer});
  return {};
}

void coordinator::on_message(client& c, const message& event) {
  if (event.type != message_type::linked || event.hosts.size() != 1 ||
      std::exchange(c.linked, true))
    return fail(event.type == message_type::failed ? event.cause : malformed_message(c.rank));
  if (ended_) return;  // `admit` may have refused `c.rank` as out of range.
  hosts_.resize(static_cast<std::size_t>(self_.size));
  hosts_[static_cast<std::size_t>(c.rank)] = event.hosts.front();
  if (++linked_ < self_.size) return;
  add_to_log({.type = message_type::linked, .hosts = hosts_});
  ended_ = true;
}

void coordinator::add_to_log(const message& event) {
  if (!ended_) event_log_ += encode(event);
  changed_.notify();
}

void coordinator::fail(const error& cause) {
  add_to_log({.type = message_type::failed, .cause = cause});
  if (std::exchange(ended_, true)) return;
  if (cause == errc::mismatch) linger_until_ = core::clock::now() + linger_after_mismatch;
  if (cause == errc::peer_lost) linger_until_ = core::clock::now() + linger_after_loss;
}

asio::awaitable<void> coordinator::write_to(client& c) {
  try {
    while (true) {
      while (c.bytes_sent == event_log_.size()) co_await changed_.wait();
      c.connection.write(
          std::string_view(event_log_).substr(std::exchange(c.bytes_sent, event_log_.size())));
      co_await c.connection.flush();
      if (ended_) changed_.notify();
    }
  } catch (const std::system_error&) {
    c.gone = true;
    changed_.notify();
  }
}

asio::awaitable<void> coordinator::finish() {
  while (std::ssize(claimed_ranks_) < expected_ && core::clock::now() < linger_until_) {
    co_await core::sleep_for(std::chrono::milliseconds(10));
  }
  const auto has_all_events = [this](const client& c) {
    return c.gone || !c.has_joined ||
           (c.bytes_sent == event_log_.size() && c.connection.is_flushed());
  };
  while (!std::all_of(clients_.begin(), clients_.end(), has_all_events)) co_await changed_.wait();

  // The keepalive connections close next. If packets are lost, that could overtake the last event
  // and look like rank 0's loss, so wait until each client's kernel has acknowledged the log.
  const auto delivered = [&has_all_events](client& c) {
    return c.gone ||
           (c.has_joined && has_all_events(c) &&
            (c.rank == 0 || net::unacknowledged(c.connection.socket().native_handle()) == 0));
  };
  const auto deadline = core::clock::now() + delivery_timeout;
  core::backoff pause;
  while (!std::all_of(clients_.begin(), clients_.end(), delivered) && core::clock::now() < deadline)
    co_await pause.wait();
}

void coordinator::abort(const error& cause) {
  fail(cause);
  for (client& c : clients_) {
    if (c.has_joined) c.connection.write(std::string_view(event_log_).substr(c.bytes_sent));
  }
}

}  // namespace convene::bootstrap
