#include "elastic/listener.hpp"

#include <sys/eventfd.h>

#include <asio/co_spawn.hpp>
#include <asio/detached.hpp>
#include <asio/post.hpp>

#include <convene/acceptor.hpp>

#include "bootstrap/addresses.hpp"
#include "bootstrap/environment.hpp"
#include "comm/observing.hpp"
#include "core/random.hpp"
#include "core/threads.hpp"
#include "mesh/frames.hpp"

namespace convene::elastic {
namespace {

// How long a caller that has proved the secret may take to send its request.
constexpr std::chrono::seconds request_timeout(5);

core::descriptor listen_at(const config& settings) try {
  return net::listen(net::tcp::endpoint(
      bootstrap::address_to_listen_at(settings.host, !settings.secret.empty()), settings.port));
} catch (const std::system_error& e) {
  core::raise(errc::invalid_argument, "cannot listen at {} port {}: {}", settings.host,
              settings.port, bootstrap::reason_to_retry(e));
}

}  // namespace

listener::listener(const config& settings)
    : settings_(settings),
      log_(comm::logger_of(settings)),
      id_(core::random_value()),
      ready_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd"),
      refusals_(log_) {
  core::descriptor socket = listen_at(settings);
  const net::tcp::endpoint own = net::local_endpoint(socket.get());
  port_ = own.port();
  log_(log_level::info, "accepting joins at {}", net::to_string(own));
  if (settings.security == security_kind::none && !bootstrap::is_loopback(own.address())) {
    log_(log_level::warning,
         "accepting joins at {} with CONVENE_SECURITY=none, so anyone who can reach it can ask",
         net::to_string(own));
  }
  if (is_private(settings)) made_up_.emplace(tasks_, id_, log_, net::acceptor::on_shortage::wait);
  acceptor_.emplace(tasks_, std::move(socket), log_);
  acceptor_->open([this](net::acceptor::pending_connection& pending) { return serve(pending); },
                  net::acceptor::on_shortage::wait);
  asio::co_spawn(io_, run(), asio::detached);
  thread_ = core::start_thread("convene-accept",
                               [this] { core::retry_allocation([this] { io_.run(); }); });
}

asio::awaitable<void> listener::run() {
  const error cause = co_await tasks_.join();
  acceptor_.reset();
  made_up_.reset();
  const std::lock_guard lock(mutex_);
  ended_ = cause;
  eventfd_write(ready_.get(), 1);
  dismiss_until(core::never, cause);
}

void listener::close() noexcept {
  std::call_once(closing_, [this] {
    core::retry_allocation([this] {
      asio::post(io_, [this, cause = error(errc::closed, "the acceptor has been closed")] {
        tasks_.end(cause);
      });
    });
    thread_.join();
  });
}

std::optional<other_root> listener::take(const asio::any_io_executor& executor) {
  const std::lock_guard lock(mutex_);
  if (ended_) throw exception(ended_);
  while (!waiting_.empty()) {
    other_root oldest = std::move(waiting_.front().caller);
    waiting_.pop_front();
    if (oldest.connection.has_ended()) continue;
    oldest.connection.stream().move_to(executor);
    oldest.connection.write(message_type::taken);
    return oldest;
  }
  eventfd_t ignored = 0;
  eventfd_read(ready_.get(), &ignored);
  return std::nullopt;
}

asio::awaitable<void> listener::serve(net::acceptor::pending_connection& pending) {
  net::write_now(pending.socket(), encode_greeting(id_));
  const net::credentials own = credentials_for(settings_, id_, made_up_ ? made_up_->secret() : "");
  std::string key;
  try {
    const net::handshake proved = co_await pending.challenge(own);
    key = proved.session_key();
  } catch (const exception& e) {
    if (e.code() == errc::unauthorized && own.is_made_up) refusals_.note(pending.socket());
    throw;
  }
  connection caller(pending.admit(), net::tls_session::role::server, std::move(key));
  if (!has_room()) {
    caller.write(message_type::retry,
                 core::failure(errc::limit_exceeded, "{} callers are waiting there already",
                               acceptor::max_waiting));
    co_return;
  }
  ++arriving_;
  const auto uncount = [](std::size_t* count) { --*count; };
  const std::unique_ptr<std::size_t, decltype(uncount)> counted(&arriving_);
  co_await core::first_of(receive_request(std::move(caller)), core::sleep_for(request_timeout));
}

asio::awaitable<void> listener::receive_request(connection caller) {
  const message first = co_await caller.read();
  if (first.type != message_type::hello) net::raise_protocol_error();
  if (const error cause = check(require_valid(parse_hello(first.body, mesh::protocol_version)))) {
    caller.write(message_type::failed, cause);
    log_(log_level::warning, "refused a join: {}", cause.message());
    co_return;
  }
  caller.write(message_type::welcome);
  if (settings_.security == security_kind::encrypt) co_await caller.stream().negotiate();
  const message request = co_await caller.read();
  if (request.type != message_type::summary) net::raise_protocol_error();
  group_summary group = require_valid(parse_summary(request.body));
  const std::lock_guard lock(mutex_);
  waiting_.push_back({{std::move(caller), std::move(group)}, core::clock::now() + time_in_queue});
  eventfd_write(ready_.get(), 1);
  if (!std::exchange(is_expiring_, true)) tasks_.spawn(expire_requests());
}

/// Runs until the queue is empty.
asio::awaitable<void> listener::expire_requests() {
  for (std::chrono::nanoseconds pause = time_in_queue; is_expiring_;) {
    co_await core::sleep_for(pause);
    const core::time_point now = core::clock::now();
    const std::lock_guard lock(mutex_);
    dismiss_until(now, error(errc::timed_out, std::string(not_accepted)));
    is_expiring_ = !waiting_.empty();
    if (is_expiring_) pause = waiting_.front().expiry - now;
  }
}

/// Requires the mutex. Closing alone would not tell a caller whose socket a forked child holds.
void listener::dismiss_until(core::time_point expiry, const error& why) {
  for (; !waiting_.empty() && waiting_.front().expiry <= expiry; waiting_.pop_front())
    waiting_.front().caller.connection.write(message_type::retry, why);
}

error listener::check(const hello& said) const {
  if (said.version != mesh::protocol_version) {
    return core::failure(errc::mismatch,
                         "the acceptor has protocol version {}, but the caller has version {}",
                         mesh::protocol_version, said.version);
  }
  if (said.security == settings_.security) return {};
  return core::failure(
      errc::mismatch,
      "the acceptor has CONVENE_SECURITY={}, but the caller has CONVENE_SECURITY={}",
      bootstrap::keyword_of(settings_.security), bootstrap::keyword_of(said.security));
}

/// Nothing watches the callers in the queue, so those that have gone are dropped here.
bool listener::has_room() {
  const std::lock_guard lock(mutex_);
  std::erase_if(waiting_, [](queued_request& r) { return r.caller.connection.has_ended(); });
  return waiting_.size() + arriving_ < acceptor::max_waiting;
}

}  // namespace convene::elastic
