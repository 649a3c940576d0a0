#include "net/acceptor.hpp"

#include <sys/resource.h>

#include <algorithm>

#include "core/random.hpp"
#include "net/tcp_state.hpp"

namespace convene::net {
namespace {

using namespace std::chrono_literals;

// A client's time for each message while other connections wait for a slot. On a busy host a client
// may wait long for a core. Time in the kernel's queue counts, so any number of silent clients
// delay the rest only once. The kernel does not report that time for a Unix socket.
constexpr auto time_to_greet = 1s;
constexpr auto time_to_greet_locally = 100ms;
constexpr auto time_to_answer = 2s;
// Added to those limits while the pending set has room.
constexpr auto leeway_with_room = 3s;
// How long `accept` may keep failing for lack of descriptors, which may be in use only briefly.
constexpr auto time_to_recover = 1s;

/// The most pending connections for one acceptor. A rank has up to four acceptors that keep any,
/// which together take at most a quarter of its descriptors.
std::size_t max_handshakes() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<std::size_t>(limit.rlim_cur / 16, 2, 64);
}

}  // namespace

acceptor::pending_connection::pending_connection(std::shared_ptr<pending_set> set,
                                                 stream_socket socket, core::time_point due)
    : pending_(std::move(set)), socket_(std::move(socket)), due_(due) {
  pending_->push_back(this);
}

void acceptor::pending_connection::note_greeting() noexcept {
  due_ = core::clock::now() + time_to_answer;
}

void acceptor::pending_connection::drop_if_overdue(std::chrono::seconds leeway) noexcept {
  // If input is waiting, the delay is this process's fault and not the client's.
  if (dropped_ || core::clock::now() < due_ + leeway || has_input(socket_.native_handle())) return;
  shutdown(socket_.native_handle(), SHUT_RDWR);
  dropped_ = true;
}

stream_socket acceptor::pending_connection::admit() {
  if (dropped_) throw std::system_error(asio::error::connection_aborted);
  std::erase(*pending_, this);
  return std::move(socket_);
}

asio::awaitable<handshake> acceptor::pending_connection::challenge(const credentials& own) {
  handshake exchange(own, core::random_value<nonce>());
  while (exchange.wanted() > 0) {
    const std::string input = co_await read_exactly(socket_, exchange.wanted());
    exchange.receive(input);
    note_greeting();
    // The output fits in the socket's buffer. This write does not suspend, so a client that has
    // been sent the listener's proof cannot be dropped before it is admitted.
    write_now(socket_, exchange.take_output());
  }
  if (exchange.state() == handshake::status::unrecognised) raise_protocol_error();
  if (exchange.state() != handshake::status::proved)
    core::raise(errc::unauthorized,
                "the connecting process has a different secret from this rank's");
  co_return exchange;
}

acceptor::acceptor(core::scope& tasks, core::descriptor listener, core::logger log)
    : tasks_(tasks),
      log_(std::move(log)),
      capacity_(max_handshakes()),
      listener_(tasks.executor(), listener.get()),
      pending_(std::make_shared<pending_set>()) {
  listener.release();
}

acceptor::~acceptor() {
  // `shutdown` frees the port even if a forked child holds the socket. A child must not call it,
  // since that would stop its parent's listener.
  if (!maker_.is_inherited()) shutdown(listener_.native_handle(), SHUT_RDWR);
}

void acceptor::open(handler serve, on_shortage policy) {
  policy_ = policy;
  serve_ = std::move(serve);
  tasks_.spawn(accept_loop());
  tasks_.spawn(sweep());
}

asio::awaitable<void> acceptor::accept_loop() {
  core::time_point deadline = core::never;
  while (true) {
    co_await listener_.async_wait(asio::posix::descriptor_base::wait_read);
    if (pending_->size() < capacity_) {
      sockaddr_storage from{};
      socklen_t size = sizeof from;
      core::descriptor socket(accept4(listener_.native_handle(), reinterpret_cast<sockaddr*>(&from),
                                      &size, SOCK_CLOEXEC));
      if (socket) {
        deadline = core::never;
        receive(std::move(socket), from.ss_family);
        continue;
      }
      // Only a lack of resources matters, and only if no pending connection can be dropped to free
      // some. Any other failure concerns one connection, such as one that has closed already.
      const error cause =
          core::system_failure("cannot accept a connection", {errno, std::system_category()});
      if (cause == errc::limit_exceeded && pending_->empty() && policy_ == on_shortage::fail) {
        if (core::clock::now() >= deadline) throw exception(cause);
        deadline = std::min(deadline, core::clock::now() + time_to_recover);
      }
    }
    drop_overdue(0s);
    co_await core::sleep_for(1ms);
  }
}

void acceptor::receive(core::descriptor socket, int family) {
  const core::time_point due =
      core::clock::now() +
      (family == AF_UNIX ? time_to_greet_locally : time_to_greet - traffic_of(socket.get()).idle);
  tasks_.spawn(run_handler(std::make_unique<pending_connection>(
      pending_, adopt(tasks_.executor(), std::move(socket), family), due)));
}

asio::awaitable<void> acceptor::sweep() {
  while (true) {
    co_await core::sleep_for(1s);
    drop_overdue(leeway_with_room);
  }
}

void acceptor::drop_overdue(std::chrono::seconds leeway) noexcept {
  for (pending_connection* c : *pending_) c->drop_if_overdue(leeway);
}

asio::awaitable<void> acceptor::run_handler(std::unique_ptr<pending_connection> connection) {
  try {
    co_await serve_(*connection);
  } catch (const std::system_error& e) {
    if (tasks_.ended() || (e.code() == errc::limit_exceeded && policy_ == on_shortage::fail)) throw;
    log_(is_from_system(e) ? log_level::debug : log_level::info, "dropped a connection: {}",
         e.what());
  }
}

}  // namespace convene::net
