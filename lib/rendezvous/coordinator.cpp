#include "rendezvous/coordinator.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "core/tcp_state.hpp"
#include "rendezvous/environment.hpp"

namespace convene::rendezvous {
namespace {

// Ranks that come just after a failure should hear of it, rather than wait for their timeout. Rank
// 0 reports it only afterwards, and a death must be reported within a second.
constexpr auto patience_after_mismatch = std::chrono::seconds(2);
constexpr auto patience_after_loss = std::chrono::milliseconds(250);
constexpr auto patience_for_delivery = std::chrono::seconds(5);

template <class T>
error differ(std::string_view what, const member& host, const T& ours, const member& newcomer,
             const T& theirs) {
  return error(errc::mismatch,
               fmt::format("rank {} has {}{}, but rank {} has {}{}", host.rank, what, ours,
                           newcomer.rank, what, theirs),
               {host.rank, newcomer.rank});
}

}  // namespace

error rival_claims(int rank) {
  return error(
      errc::mismatch,
      fmt::format("two processes both claim to be rank {}; if another job meets at this port, "
                  "give each its own MASTER_PORT or CONVENE_JOB",
                  rank),
      {rank});
}

coordinator::coordinator(core::scope& tasks, core::descriptor listener, member host,
                         core::credentials required, std::chrono::nanoseconds liveness,
                         const core::logger& log)
    : tasks_(tasks),
      host_(std::move(host)),
      required_(std::move(required)),
      changed_(tasks.executor()),
      lifelines_(liveness),
      refusals_(log),
      gate_(tasks, std::move(listener), log),
      joined_(static_cast<std::size_t>(host_.size)),
      expected_(host_.size) {
  tasks_.spawn(watch(lifelines_));
  gate_.open([this](core::gate::visitor& caller) { return answer(caller); });
}

asio::awaitable<void> coordinator::answer(core::gate::visitor& caller) {
  std::optional<core::handshake> proved;
  try {
    proved = co_await caller.challenge(required_);
  } catch (const exception& e) {
    if (e.code() == errc::unauthorized && required_.is_made_up) refusals_.note(caller.socket());
    throw;
  }
  const core::introduction who = proved->caller();
  if (who.use == core::purpose::lifeline) {
    lifelines_.add(who.caller, core::descriptor(caller.admit().release()));
    co_return;
  }
  message hello;
  try {
    hello = co_await read_message(caller.socket(), host_.version, -1);
  } catch (const exception&) {
    core::raise_protocol_error();  // It is no rank yet, so it fails nobody.
  }
  // A rank that is already forming its next group is turned away, and will come again.
  if (hello.type != message_type::hello || linked_ == host_.size) co_return;
  core::stream socket = caller.admit();
  if (const error cause = check_hello(hello.who)) {
    callers_.insert(hello.who.rank);
    core::write_now(socket, encode(message{.type = message_type::failed, .cause = cause}));
    fail(cause);
    co_return;
  }
  if (!lifelines_.guard(who.caller, socket.native_handle())) co_return;

  guests_.push_back(
      {.connection = {std::move(socket), core::tls_session::role::server, proved->session_key()},
       .ticket = who.caller,
       .rank = hello.who.rank});
  callers_.insert(hello.who.rank);
  tasks_.spawn(listen_to(guests_.back()));
}

asio::awaitable<void> coordinator::welcome(guest& g) {
  g.connection.write(encode(message{.type = message_type::welcome}));
  if (host_.security == security_kind::encrypt) co_await g.connection.negotiate();
  const message news = co_await read_message(g.connection, host_.version, g.rank);
  if (news.type != message_type::joined || news.who.rank != g.rank)
    throw exception(news.type == message_type::failed ? news.cause : malformed_message(g.rank));
  if (linked_ == host_.size) {  // The group has formed meanwhile, so it is a twin.
    g.connection.write(
        encode(message{.type = message_type::failed, .cause = rival_claims(g.rank)}));
    throw exception(rival_claims(g.rank));
  }
  g.has_joined = true;
  tasks_.spawn(tell(g));
  if (const error cause = admit(news.who)) fail(cause);
}

asio::awaitable<void> coordinator::listen_to(guest& g) {
  try {
    co_await welcome(g);
    while (true) {
      const message news = co_await read_message(g.connection, host_.version, g.rank);
      hear(g, news);
    }
  } catch (const std::system_error& e) {
    if (tasks_.ended()) co_return;
    g.gone = core::is_from_system(e) || !g.has_joined;
    if (!core::is_from_system(e)) co_return fail(core::to_error(std::current_exception()));
  }
  changed_.notify();
  if (ended_) co_return;
  const error loss = co_await loss_of(g.rank, 0, lifelines_, g.ticket);
  fail(loss);
}

error coordinator::check_hello(const member& newcomer) const {
  if (newcomer.version != host_.version) {
    return differ("protocol version ", host_, host_.version, newcomer, newcomer.version);
  }
  if (newcomer.security == host_.security) return {};
  return differ("CONVENE_SECURITY=", host_, keyword_of(host_.security), newcomer,
                keyword_of(newcomer.security));
}

error coordinator::admit(const member& newcomer) {
  expected_ = std::max(expected_, newcomer.size);
  if (newcomer.size != host_.size || newcomer.rank < 0 || newcomer.rank >= host_.size) {
    return differ("a group size of ", host_, host_.size, newcomer, newcomer.size);
  }
  if (newcomer.terms != host_.terms)
    return differ("", host_, host_.terms, newcomer, newcomer.terms);
  if (joined_[static_cast<std::size_t>(newcomer.rank)]) return rival_claims(newcomer.rank);
  joined_[static_cast<std::size_t>(newcomer.rank)] = true;
  add_to_story({.type = message_type::joined, .who = newcomer});
  return {};
}

void coordinator::hear(guest& g, const message& news) {
  if (news.type != message_type::linked || news.hosts.size() != 1 || std::exchange(g.linked, true))
    return fail(news.type == message_type::failed ? news.cause : malformed_message(g.rank));
  if (ended_) return;  // Its rank may be the reason.
  hosts_.resize(static_cast<std::size_t>(host_.size));
  hosts_[static_cast<std::size_t>(g.rank)] = news.hosts.front();
  if (++linked_ < host_.size) return;
  add_to_story({.type = message_type::linked, .hosts = hosts_});
  ended_ = true;
}

void coordinator::add_to_story(const message& news) {
  if (!ended_) story_ += encode(news);
  changed_.notify();
}

void coordinator::fail(const error& cause) {
  add_to_story({.type = message_type::failed, .cause = cause});
  if (std::exchange(ended_, true)) return;
  if (cause == errc::mismatch) latecomers_until_ = core::clock::now() + patience_after_mismatch;
  if (cause == errc::peer_lost) latecomers_until_ = core::clock::now() + patience_after_loss;
}

asio::awaitable<void> coordinator::tell(guest& g) {
  try {
    while (true) {
      while (g.told == story_.size()) co_await changed_.wait();
      g.connection.write(std::string_view(story_).substr(std::exchange(g.told, story_.size())));
      co_await g.connection.flush();
      if (ended_) changed_.notify();
    }
  } catch (const std::system_error&) {
    g.gone = true;
    changed_.notify();
  }
}

asio::awaitable<void> coordinator::finish() {
  while (std::ssize(callers_) < expected_ && core::clock::now() < latecomers_until_) {
    co_await core::sleep_for(std::chrono::milliseconds(10));
  }
  const auto informed = [this](const guest& g) {
    return g.gone || !g.has_joined || (g.told == story_.size() && g.connection.is_flushed());
  };
  while (!std::all_of(guests_.begin(), guests_.end(), informed)) co_await changed_.wait();

  // On a network that loses packets, the end of the lifelines could overtake the end of the story.
  const auto delivered = [&informed](guest& g) {
    return g.gone ||
           (g.has_joined && informed(g) &&
            (g.rank == 0 || core::unacknowledged(g.connection.socket().native_handle()) == 0));
  };
  const auto give_up = core::clock::now() + patience_for_delivery;
  core::backoff pause;
  while (!std::all_of(guests_.begin(), guests_.end(), delivered) && core::clock::now() < give_up)
    co_await pause.wait();
}

void coordinator::abandon(const error& cause) {
  fail(cause);
  for (guest& g : guests_) {
    if (g.has_joined) g.connection.write(std::string_view(story_).substr(g.told));
  }
}

}  // namespace convene::rendezvous
