#include "rendezvous/coordinator.hpp"

#include <algorithm>

#include "core/failure.hpp"

namespace convene::rendezvous {
namespace {

// Ranks that come just after a disagreement should hear of it, rather than wait for their timeout.
constexpr auto patience_for_latecomers = std::chrono::seconds(2);

template <class T>
error differ(std::string_view what, const member& host, const T& ours, const member& newcomer,
             const T& theirs) {
  return error(errc::mismatch,
               fmt::format("rank {} has {}{}, but rank {} has {}{}", host.rank, what, ours,
                           newcomer.rank, what, theirs),
               {host.rank, newcomer.rank});
}

}  // namespace

coordinator::coordinator(core::scope& tasks, core::tcp::acceptor listener, member host,
                         std::uint64_t number)
    : tasks_(tasks),
      listener_(std::move(listener)),
      host_(std::move(host)),
      number_(number),
      changed_(listener_.get_executor()),
      joined_(static_cast<std::size_t>(host_.size)),
      expected_(host_.size) {
  tasks_.spawn(accept_guests());
}

asio::awaitable<void> coordinator::accept_guests() {
  while (true) {
    core::tcp::socket socket = co_await core::accept(listener_);
    tasks_.spawn(listen_to(std::move(socket)));
  }
}

asio::awaitable<void> coordinator::listen_to(core::tcp::socket socket) {
  int rank = -1;
  try {
    const std::string hello = co_await read_message(socket);
    core::decoder in(hello);
    if (in.get<message_type>() != message_type::hello || in.get<std::uint64_t>() != number_)
      co_return;
    const member newcomer = decode_member(in);
    // A rank that is already forming its next group is turned away, and will come again.
    if ((newcomer.version == host_.version && !in.ok()) || linked_ == host_.size) co_return;

    guests_.push_back({std::move(socket)});
    guest& g = guests_.back();
    tasks_.spawn(tell(g));
    if (const error cause = admit(newcomer)) fail(cause);
    rank = newcomer.rank;
    while (true) {
      const std::string message = co_await read_message(g.socket);
      hear(rank, message);
    }
  } catch (const std::system_error&) {
    if (rank >= 0 && !tasks_.ended()) {
      fail(error(errc::peer_lost, fmt::format("rank {} was lost", rank), {rank}));
    }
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
  if (joined_[static_cast<std::size_t>(newcomer.rank)]) {
    return error(errc::mismatch,
                 fmt::format("two processes both claim to be rank {}", newcomer.rank),
                 {newcomer.rank});
  }
  joined_[static_cast<std::size_t>(newcomer.rank)] = true;
  core::encoder message;
  encode(message.put(message_type::joined), newcomer);
  add_to_story(message);
  return {};
}

void coordinator::hear(int rank, const std::string& message) {
  core::decoder in(message);
  const auto type = in.get<message_type>();
  if (type == message_type::linked) {
    one_host_ = in.get<std::uint8_t>() != 0 && one_host_;
    if (++linked_ < host_.size) return;
    add_to_story(core::encoder().put(message_type::linked).put(one_host_));
    ended_ = true;
  } else if (const error cause = type == message_type::failed ? in.get_error() : error()) {
    fail(cause);
  } else {
    fail(error(errc::peer_lost, fmt::format("rank {} sent a malformed message", rank), {rank}));
  }
}

void coordinator::add_to_story(const core::encoder& message) {
  if (!ended_) story_ += frame(message);
  changed_.notify();
}

void coordinator::fail(const error& cause) {
  add_to_story(core::encoder().put(message_type::failed).put(cause));
  if (!std::exchange(ended_, true)) awaits_latecomers_ = cause == errc::mismatch;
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
  const auto until = core::clock::now() + patience_for_latecomers;
  while (awaits_latecomers_ && std::ssize(guests_) < expected_ && core::clock::now() < until) {
    co_await core::sleep_for(std::chrono::milliseconds(10));
  }
  const auto informed = [this](const guest& g) { return g.gone || g.told == story_.size(); };
  while (!std::all_of(guests_.begin(), guests_.end(), informed)) co_await changed_.wait();
}

void coordinator::abandon(const error& cause) {
  fail(cause);
  for (guest& g : guests_) write_now(g.socket, std::string_view(story_).substr(g.told));
}

}  // namespace convene::rendezvous
