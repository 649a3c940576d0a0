#include "listener.hpp"

#include <array>
#include <cstdio>
#include <optional>

#include "http.hpp"
#include "routes.hpp"

namespace server {

using asio::ip::tcp;
using namespace asio::experimental::awaitable_operators;
using namespace std::chrono_literals;
using std::chrono::steady_clock;

/// Answers one client's requests, one at a time. A broken socket is thrown out of `run`.
class listener::connection {
 public:
  connection(listener& owner, tcp::socket socket)
      : owner_(owner), socket_(std::move(socket)), reader_(owner.settings_.max_body) {
    owner_.connections_.insert(this);
  }
  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;
  ~connection() {
    owner_.connections_.erase(this);
    owner_.departure_.cancel();
  }

  asio::awaitable<void> run() {
    socket_.set_option(tcp::no_delay(true));
    std::string last_words;
    try {
      for (bool keep_alive = true; keep_alive;) {
        const std::optional<http::request> request = co_await read_request();
        if (!request) co_return;
        // A hang-up cancels the other side, and with it the request on every rank.
        const auto first = co_await (respond(owner_.group_, *request) || hang_up());
        if (first.index() == 1) co_return;
        keep_alive = request->keep_alive && !owner_.group_.stopping();
        co_await write(http::serialize(std::get<0>(first), keep_alive, request->method == "HEAD"));
      }
    } catch (const http::bad_request& e) {
      last_words = http::serialize(error_response(e.status(), e.what()), false, reader_.is_head());
    }
    if (!last_words.empty()) co_await write(std::move(last_words));
    co_await linger();
  }

  /// A read that has already succeeded is not cancelled, so its request is still answered.
  void end_if_idle() {
    if (waiting_ && idle()) socket_.cancel();
  }

  void close() {
    std::error_code ignored;
    socket_.close(ignored);
    cut_off_.cancel();
  }

 private:
  bool idle() const {
    std::error_code ignored;
    return reader_.idle() && socket_.available(ignored) == 0;
  }

  steady_clock::time_point idle_deadline() const {
    return steady_clock::now() + owner_.settings_.idle_timeout;
  }

  /// Returns nothing if the connection ends between requests.
  asio::awaitable<std::optional<http::request>> read_request() {
    // A request has one deadline from its first byte, so that trickling it gains nothing.
    auto deadline = idle_deadline();
    for (bool begun = false;;) {
      const auto progress = reader_.parse();
      if (progress == http::reader::progress::has_request) co_return reader_.take();
      if (progress == http::reader::progress::needs_continue) {
        co_await write(std::string(http::continue_line));
        continue;
      }
      if (!reader_.idle() && !std::exchange(begun, true)) deadline = idle_deadline();
      if (owner_.group_.stopping() && idle()) co_return std::nullopt;

      waiting_ = true;
      const auto [e, size] = co_await socket_.async_read_some(
          asio::buffer(buffer_), asio::cancel_at(deadline, asio::as_tuple));
      waiting_ = false;
      reader_.feed({buffer_.data(), size});
      if (begun && steady_clock::now() >= deadline) {
        throw http::bad_request(408, "the request took too long to arrive");
      }
      if (e) co_return std::nullopt;
    }
  }

  /// Completes when the client has closed its side. The end of the stream comes after whatever the
  /// client has pipelined, so that is read, up to a limit.
  asio::awaitable<void> hang_up() {
    while (reader_.unparsed() < max_read_ahead) {
      const auto [e, size] =
          co_await socket_.async_read_some(asio::buffer(buffer_), asio::as_tuple);
      reader_.feed({buffer_.data(), size});
      if (e) co_return;
    }
    if (socket_.is_open()) co_await cut_off_.async_wait(asio::as_tuple);
  }

  asio::awaitable<void> write(std::string bytes) {
    co_await asio::async_write(socket_, asio::buffer(bytes), asio::cancel_at(idle_deadline()));
  }

  /// Closing with unread input would reset the connection, which may destroy the last response.
  asio::awaitable<void> linger() {
    socket_.shutdown(tcp::socket::shutdown_send);
    const auto deadline = steady_clock::now() + 1s;
    while (steady_clock::now() < deadline) {
      const auto [e, size] = co_await socket_.async_read_some(
          asio::buffer(buffer_), asio::cancel_at(deadline, asio::as_tuple));
      if (e) break;
    }
  }

  static constexpr std::size_t max_read_ahead = 64 << 10;

  listener& owner_;
  tcp::socket socket_;
  asio::steady_timer cut_off_{socket_.get_executor(), steady_clock::time_point::max()};
  http::reader reader_;
  std::array<char, 4096> buffer_{};
  bool waiting_ = false;
};

listener::listener(const asio::any_io_executor& executor, engine& group, options settings)
    : group_(group), settings_(std::move(settings)), acceptor_(executor), departure_(executor) {
  try {
    const tcp::endpoint where(asio::ip::make_address(settings_.address), settings_.port);
    acceptor_ = tcp::acceptor(executor, where);
  } catch (const std::system_error& e) {
    throw std::system_error(e.code(), "cannot listen on " + settings_.address + ", port " +
                                          std::to_string(settings_.port));
  }
}

asio::awaitable<void> listener::serve(tcp::socket socket) {
  connection client(*this, std::move(socket));
  co_await client.run();
}

asio::awaitable<void> listener::accept() {
  while (true) {
    // Past the limit, clients wait in the kernel's queue.
    while (connections_.size() >= settings_.max_connections) {
      departure_.expires_at(steady_clock::time_point::max());
      co_await departure_.async_wait(asio::as_tuple);
    }
    auto [e, socket] = co_await acceptor_.async_accept(asio::as_tuple);
    if (!e) {
      asio::co_spawn(acceptor_.get_executor(), serve(std::move(socket)), asio::detached);
    } else if (e != asio::error::operation_aborted) {
      // Most likely the descriptors have run out, and trying again at once would spin.
      std::fprintf(stderr, "accept: %s\n", e.message().c_str());
      departure_.expires_after(1s);
      co_await departure_.async_wait(asio::as_tuple);
    }
  }
}

asio::awaitable<void> listener::drain() {
  acceptor_.close();
  for (connection* client : connections_) client->end_if_idle();
  departure_.expires_after(settings_.drain_timeout);
  while (!connections_.empty()) {
    const auto [e] = co_await departure_.async_wait(asio::as_tuple);
    if (e) continue;
    for (connection* client : connections_) client->close();
    departure_.expires_at(steady_clock::time_point::max());
  }
}

}  // namespace server
