#include "stand_in/wires.hpp"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "stand_in/memory.hpp"

namespace stand_in {
namespace {

constexpr int channels = 4;
constexpr int tick_ms = 5;
// A send of this size succeeds even if its peer has gone, as it would into NCCL's buffers.
constexpr std::size_t wire_buffer = 64 << 10;

struct greeting {
  int rank;
  channel way;
};

struct socket_name {
  socket_name(const std::string& name, int rank) {
    address.sun_family = AF_UNIX;
    (name + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
};

int open_socket() { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

bool await_input(int descriptor, const wait_predicate& go_on) {
  pollfd wanted{descriptor, POLLIN, 0};
  while (::poll(&wanted, 1, tick_ms) != 1)
    if (!go_on(false)) return false;
  return true;
}

// Moves what the socket allows. False if the peer has vanished.
bool advance(int descriptor, transfer& each) {
  while (each.size != 0) {
    const ssize_t moved = each.sending ? ::send(descriptor, each.data, each.size, MSG_NOSIGNAL)
                                       : ::recv(descriptor, each.data, each.size, 0);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return true;
    if (moved <= 0 && (!each.sending || each.size > wire_buffer)) return false;
    const std::size_t done = moved > 0 ? static_cast<std::size_t>(moved) : each.size;
    each.data = static_cast<std::byte*>(each.data) + done;
    each.size -= done;
  }
  return true;
}

}  // namespace

wires::wires(int rank, int size)
    : rank_(rank), size_(size), sockets_(static_cast<std::size_t>(size) * channels, -1) {
  // Eight ranks in one process take 224 descriptors for each communicator.
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

wires::~wires() {
  for (const int each : sockets_)
    if (each >= 0) ::close(each);
}

int& wires::socket_of(int peer, channel way) {
  return sockets_.at(static_cast<std::size_t>(peer) * channels + static_cast<std::size_t>(way));
}

bool wires::connect_to(const std::string& name, int peer, channel way,
                       const wait_predicate& go_on) {
  const int descriptor = socket_of(peer, way) = open_socket();
  if (descriptor < 0) return false;
  const socket_name target(name, peer);
  while (::connect(descriptor, target.get(), sizeof target.address) != 0) {
    if (!go_on(false)) return false;
    ::poll(nullptr, 0, 1);  // Nothing tells when the peer begins to listen.
  }
  greeting hello{rank_, way};
  std::vector<transfer> sends{{peer, way, true, &hello, sizeof hello}};
  return exchange(sends, go_on);
}

bool wires::accept_one(int listener, const wait_predicate& go_on) {
  if (!await_input(listener, go_on)) return false;
  const int descriptor = ::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (descriptor < 0) return false;
  greeting hello{};
  const bool greeted =
      await_input(descriptor, go_on) && ::recv(descriptor, &hello, sizeof hello, 0) == sizeof hello;
  if (!greeted || hello.rank <= rank_ || hello.rank >= size_ ||
      socket_of(hello.rank, hello.way) >= 0) {
    ::close(descriptor);
    return false;
  }
  socket_of(hello.rank, hello.way) = descriptor;
  return true;
}

bool wires::connect(const std::string& name, const wait_predicate& go_on) {
  const int listener = open_socket();
  if (listener < 0) return false;
  const socket_name own(name, rank_);
  bool good =
      ::bind(listener, own.get(), sizeof own.address) == 0 && ::listen(listener, SOMAXCONN) == 0;
  for (int i = 0; good && i < rank_ * channels; ++i)
    good = connect_to(name, i / channels, static_cast<channel>(i % channels), go_on);
  for (int i = (rank_ + 1) * channels; good && i < size_ * channels; ++i)
    good = accept_one(listener, go_on);
  ::close(listener);
  return good;
}

bool wires::exchange(std::vector<transfer>& transfers, const wait_predicate& go_on) {
  while (true) {
    std::vector<pollfd> blocked;
    bool peer_lost = false;
    for (transfer& each : transfers) {
      if (each.size == 0) continue;
      const pollfd wanted{socket_of(each.peer, each.way),
                          each.sending ? short{POLLOUT} : short{POLLIN}, 0};
      const auto is_ahead = [&](const pollfd& other) {
        return other.fd == wanted.fd && other.events == wanted.events;
      };
      if (std::ranges::any_of(blocked, is_ahead)) continue;
      if (!advance(wanted.fd, each)) {
        peer_lost = true;
      } else if (each.size != 0) {
        blocked.push_back(wanted);
      }
    }
    if (blocked.empty() && !peer_lost) return true;
    if (!go_on(peer_lost)) return false;
    ::poll(blocked.data(), blocked.size(), tick_ms);
  }
}

void wires::send_garbage(const std::vector<transfer>& transfers) {
  const std::vector<std::byte> junk(wire_buffer, std::byte{garbage});
  for (const transfer& each : transfers) {
    for (std::size_t left = each.sending ? each.size : 0; left != 0;) {
      const ssize_t sent = ::send(socket_of(each.peer, each.way), junk.data(),
                                  std::min(left, junk.size()), MSG_NOSIGNAL);
      if (sent <= 0) break;
      left -= static_cast<std::size_t>(sent);
    }
  }
}

std::size_t wires::discard(int peer, channel way, std::size_t most) {
  std::array<std::byte, 1024> sink{};
  const ssize_t got = ::recv(socket_of(peer, way), sink.data(), std::min(most, sink.size()), 0);
  return got > 0 ? static_cast<std::size_t>(got) : 0;
}

void wires::shut_down() {
  for (const int each : sockets_)
    if (each >= 0) ::shutdown(each, SHUT_WR);
}

void wires::disconnect() {
  shut_down();
  for (int peer = 0; peer < size_; ++peer) {
    pollfd wanted{socket_of(peer, channel::connects), POLLRDHUP, 0};
    while (peer != rank_ && ::poll(&wanted, 1, -1) != 1) continue;
  }
}

}  // namespace stand_in
