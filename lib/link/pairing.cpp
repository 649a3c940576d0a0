#include "link/pairing.hpp"

#include <sys/eventfd.h>

#include <cstring>

#include "core/codec.hpp"

namespace convene::link {
namespace {

// Longer than the kernel's own patience: the meeting's timeout is what ends a hopeless call.
constexpr auto dial_patience = std::chrono::seconds(3600);

}  // namespace

pairing::pairing(core::scope& tasks, int rank, int size, link_kind preference,
                 const core::logger& log)
    : tasks_(tasks),
      rank_(rank),
      preference_(preference),
      log_(log),
      all_linked_(tasks.executor()),
      linked_(static_cast<std::size_t>(size)),
      remaining_(size - 1) {
  linked_[static_cast<std::size_t>(rank)] = true;
}

std::string pairing::listen(const asio::ip::address& address) {
  const auto endpoint =
      tcp_listener_.emplace(core::listen(tasks_.executor(), {address, 0})).local_endpoint();
  log_(log_level::info, "listening at {}", core::to_string(endpoint));
  std::string name;
  if (preference_ != link_kind::tcp) {
    try {
      made_.doorbell =
          core::descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd");
      name = fmt::format("convene-{:016x}{:016x}", core::random_number(), core::random_number());
      unix_listener_.emplace(listen_for_shm(tasks_.executor(), name));
    } catch (const std::system_error& e) {
      log_(log_level::info, "no shared memory: {}", e.what());
      name.clear();
    }
  }
  return core::encoder().put(address.to_string()).put(endpoint.port()).put(name).bytes();
}

asio::awaitable<connections> pairing::link_all(std::vector<std::string> addresses,
                                               std::uint64_t meeting) {
  meeting_ = meeting;
  tasks_.spawn(accept_tcp());
  if (unix_listener_) tasks_.spawn(accept_unix());
  for (int peer = 0; peer < rank_; ++peer) {
    tasks_.spawn(call(peer, std::move(addresses[static_cast<std::size_t>(peer)])));
  }
  while (remaining_ > 0) co_await all_linked_.wait();
  co_return std::move(made_);
}

std::vector<int> pairing::unlinked() const {
  std::vector<int> peers;
  for (std::size_t peer = 0; peer < linked_.size(); ++peer) {
    if (!linked_[peer]) peers.push_back(static_cast<int>(peer));
  }
  return peers;
}

shm_party pairing::party() const noexcept {
  return {.self = {meeting_, rank_},
          .doorbell = made_.doorbell.get(),
          .capacity = segment::capacity_for(static_cast<int>(linked_.size()))};
}

/// Returns whether `peer` is a rank that was waiting for a link.
bool pairing::claim(std::int64_t peer, bool shared) {
  if (peer < 0 || peer >= std::ssize(linked_) || linked_[static_cast<std::size_t>(peer)])
    return false;
  linked_[static_cast<std::size_t>(peer)] = true;
  log_(!shared && preference_ == link_kind::shm ? log_level::warning : log_level::info,
       "linked to rank {} by {}", peer, shared ? "shared memory" : "TCP");
  if (--remaining_ == 0) all_linked_.notify();
  return true;
}

asio::awaitable<void> pairing::call(int peer, std::string address) {
  core::decoder in(address);
  const std::string host(in.get_string());
  const auto port = in.get<std::uint16_t>();
  std::string name(in.get_string());

  if (unix_listener_ && !name.empty()) {
    try {
      shm_connection link = co_await offer_shm(party(), peer, std::move(name));
      if (claim(peer, true)) made_.shm.push_back(std::move(link));
      co_return;
    } catch (const std::system_error& e) {
      log_(log_level::info, "no shared memory with rank {}: {}", peer, e.what());
    }
  }
  try {
    const core::tcp::endpoint endpoint(asio::ip::make_address(host), port);
    core::tcp::socket socket = co_await core::dial(endpoint, dial_patience);
    const greeting self = party().self;
    co_await core::write_all(socket, {reinterpret_cast<const char*>(&self), sizeof self});
    if (claim(peer, false)) made_.tcp.push_back({peer, core::descriptor(socket.release())});
  } catch (const std::system_error& e) {
    const error cause = core::system_failure(
        fmt::format("rank {} cannot reach rank {} at {} port {}", rank_, peer, host, port),
        e.code());
    throw exception(cause == errc::limit_exceeded
                        ? cause
                        : error(errc::peer_lost, std::string(cause.message()), {peer}));
  }
}

asio::awaitable<void> pairing::accept_tcp() {
  while (true) {
    core::tcp::socket socket = co_await core::accept(tcp_listener_.value());
    tasks_.spawn(answer_tcp(std::move(socket)));
  }
}

asio::awaitable<void> pairing::accept_unix() {
  while (true) {
    unix_socket socket = co_await unix_listener_.value().async_accept();
    tasks_.spawn(answer_unix(std::move(socket)));
  }
}

asio::awaitable<void> pairing::answer_tcp(core::tcp::socket socket) {
  try {
    const std::string bytes = co_await core::read_exactly(socket, sizeof(greeting));
    greeting caller;
    std::memcpy(&caller, bytes.data(), sizeof caller);
    if (caller.meeting == meeting_ && claim(caller.rank, false)) {
      made_.tcp.push_back({static_cast<int>(caller.rank), core::descriptor(socket.release())});
    }
  } catch (const std::system_error& e) {
    log_(log_level::debug, "dropped a connection: {}", e.what());
  }
}

asio::awaitable<void> pairing::answer_unix(unix_socket socket) {
  try {
    shm_connection link = co_await accept_shm(party(), std::move(socket));
    if (claim(link.peer, true)) made_.shm.push_back(std::move(link));
  } catch (const std::system_error& e) {
    log_(log_level::info, "no shared memory with a caller: {}", e.what());
  }
}

}  // namespace convene::link
