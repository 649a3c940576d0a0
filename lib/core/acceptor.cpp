#include "core/acceptor.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "core/random.hpp"
#include "core/tcp_state.hpp"

namespace convene::core {
namespace {

using namespace std::chrono_literals;

// These apply when others are waiting. On a crowded machine a caller may wait long for a processor.
// Time in the kernel's queue counts, so any number of silent callers hold the rest up only once;
// but the kernel does not tell that time for a Unix socket.
constexpr auto time_to_greet = 1s;
constexpr auto time_to_greet_locally = 100ms;
constexpr auto time_to_answer = 2s;
// Added while there is room.
constexpr auto leeway_with_room = 3s;
// Descriptors that were in use for a moment are back by then.
constexpr auto time_to_recover = 1s;

/// A rank has up to four listeners that keep callers, which together take at most a quarter of its
/// descriptors.
std::size_t max_handshakes() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<std::size_t>(limit.rlim_cur / 16, 2, 64);
}

}  // namespace

struct acceptor::pending_set {
  std::vector<pending_connection*> connections;  // Those not yet admitted.
};

acceptor::pending_connection::pending_connection(std::shared_ptr<pending_set> room,
                                                 stream_socket socket, time_point due)
    : pending_(std::move(room)), socket_(std::move(socket)), due_(due) {
  pending_->connections.push_back(this);
}

void acceptor::pending_connection::leave_pending() noexcept {
  std::erase(pending_->connections, this);
}

void acceptor::pending_connection::note_greeting() noexcept {
  due_ = clock::now() + time_to_answer;
}

stream_socket acceptor::pending_connection::admit() {
  if (dropped_) throw std::system_error(asio::error::connection_aborted);
  leave_pending();
  return std::move(socket_);
}

asio::awaitable<handshake> acceptor::pending_connection::challenge(const credentials& own) {
  handshake exchange(own, random_value<nonce>());
  while (exchange.wanted() > 0) {
    const std::string input = co_await read_exactly(socket_, exchange.wanted());
    exchange.receive(input);
    note_greeting();
    // It fits in the socket's buffer. Not waiting means that a caller who has been told that it is
    // in cannot be dropped before it is admitted.
    write_now(socket_, exchange.take_output());
  }
  if (exchange.state() == handshake::status::stranger) raise_protocol_error();
  if (exchange.state() != handshake::status::proved)
    raise(errc::unauthorized, "the caller's secret is not this rank's");
  co_return exchange;
}

acceptor::acceptor(scope& tasks, descriptor listener, logger log)
    : tasks_(tasks),
      log_(std::move(log)),
      capacity_(max_handshakes()),
      listener_(tasks.executor(), listener.get()),
      pending_(std::make_shared<pending_set>()) {
  listener.release();
}

acceptor::~acceptor() {
  // A forked child would keep the port taken, and must not take it from its parent either.
  if (!maker_.is_inherited()) shutdown(listener_.native_handle(), SHUT_RDWR);
}

void acceptor::open(handler serve) {
  serve_ = std::move(serve);
  tasks_.spawn(accept_loop());
  tasks_.spawn(sweep());
}

asio::awaitable<void> acceptor::accept_loop() {
  time_point deadline = never;
  while (true) {
    co_await listener_.async_wait(asio::posix::descriptor_base::wait_read);
    if (pending_->connections.size() < capacity_) {
      sockaddr_storage caller{};
      socklen_t size = sizeof caller;
      descriptor socket(accept4(listener_.native_handle(), reinterpret_cast<sockaddr*>(&caller),
                                &size, SOCK_CLOEXEC));
      if (socket) {
        deadline = never;
        receive(std::move(socket), caller.ss_family);
        continue;
      }
      // Any other failure concerns one caller, such as one that has hung up already.
      const error cause =
          system_failure("cannot accept a connection", {errno, std::system_category()});
      if (cause == errc::limit_exceeded && pending_->connections.empty()) {
        if (clock::now() >= deadline) throw exception(cause);
        deadline = std::min(deadline, clock::now() + time_to_recover);
      }
    }
    drop_overdue(0s);
    co_await sleep_for(1ms);
  }
}

void acceptor::receive(descriptor socket, int family) {
  const time_point due =
      clock::now() +
      (family == AF_UNIX ? time_to_greet_locally : time_to_greet - traffic_of(socket.get()).idle);
  tasks_.spawn(run_handler(std::make_unique<pending_connection>(
      pending_, adopt(tasks_.executor(), std::move(socket), family), due)));
}

asio::awaitable<void> acceptor::sweep() {
  while (true) {
    co_await sleep_for(1s);
    drop_overdue(leeway_with_room);
  }
}

/// Their tasks find their sockets shut down.
void acceptor::drop_overdue(std::chrono::seconds leeway) noexcept {
  const time_point now = clock::now();
  for (pending_connection* v : pending_->connections) {
    const int socket = v->socket_.native_handle();
    if (v->dropped_ || now < v->due_ + leeway) continue;
    // With input, it is this rank that is slow.
    if (has_input(socket)) continue;
    shutdown(socket, SHUT_RDWR);
    v->dropped_ = true;
  }
}

asio::awaitable<void> acceptor::run_handler(std::unique_ptr<pending_connection> connection) {
  try {
    co_await serve_(*connection);
  } catch (const std::system_error& e) {
    if (tasks_.ended() || e.code() == errc::limit_exceeded) throw;
    log_(is_from_system(e) ? log_level::debug : log_level::info, "dropped a connection: {}",
         e.what());
  }
}

}  // namespace convene::core
