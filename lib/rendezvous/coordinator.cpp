#include "rendezvous/coordinator.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "core/tcp_state.hpp"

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
      gate_(tasks, std::move(listener), log),
      joined_(static_cast<std::size_t>(host_.size)),
      expected_(host_.size) {
  tasks_.spawn(watch(lifelines_));
  gate_.open([this](core::gate::visitor& caller) { return answer(caller); });
}

asio::awaitable<void> coordinator::answer(core::gate::visitor& caller) {
  const core::introduction who = co_await caller.challenge(required_);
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
  if (!lifelines_.guard(who.caller, socket.native_handle())) co_return;

  guests_.push_back({.socket = std::move(socket), .ticket = who.caller, .rank = hello.who.rank});
  callers_.insert(hello.who.rank);
  tasks_.spawn(tell(guests_.back()));
  tasks_.spawn(listen_to(guests_.back()));
  if (const error cause = admit(hello.who)) fail(cause);
}

asio::awaitable<void> coordinator::listen_to(guest& g) {
  try {
    while (true) {
      const message news = co_await read_message(g.socket, host_.version, g.rank);
      hear(g, news);
    }
  } catch (const std::system_error& e) {
    if (tasks_.ended()) co_return;
    g.gone = core::is_from_system(e);
    fail(g.gone ? loss_of(g.rank, 0, lifelines_.verdict(g.ticket))
                : core::to_error(std::current_exception()));
  }
}

error coordinator::admit(const member& newcomer) {
  if (newcomer.version != host_.version) {
    return differ("protocol version ", host_, host_.version, newcomer, newcomer.version);
  }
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
      const std::string news = story_.substr(g.told);  // The story may move meanwhile.
      g.told += co_await g.socket.async_write_some(asio::buffer(news));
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
  const auto informed = [this](const guest& g) { return g.gone || g.told == story_.size(); };
  while (!std::all_of(guests_.begin(), guests_.end(), informed)) co_await changed_.wait();

  // On a network that loses packets, the end of the lifelines could overtake the end of the story.
  const auto delivered = [](guest& g) {
    return g.gone || g.rank == 0 || core::unacknowledged(g.socket.native_handle()) == 0;
  };
  const auto give_up = core::clock::now() + patience_for_delivery;
  core::backoff pause;
  while (!std::all_of(guests_.begin(), guests_.end(), delivered) && core::clock::now() < give_up)
    co_await pause.wait();
}

void coordinator::abandon(const error& cause) {
  fail(cause);
  for (guest& g : guests_) core::write_now(g.socket, std::string_view(story_).substr(g.told));
}

}  // namespace convene::rendezvous
