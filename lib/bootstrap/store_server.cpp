#include "bootstrap/store_server.hpp"

#include "bootstrap/job_socket.hpp"
#include "core/codec.hpp"

namespace convene::bootstrap {
namespace {

std::string own_address(net::stream_socket& socket) {
  if (socket.local_endpoint().protocol().family() == AF_UNIX) return {};
  return net::local_endpoint(socket.native_handle()).address().to_string();
}

/// The I/O for one admitted client. Replies have a coroutine of their own, since another client's
/// request can end this client's `wait`.
class connection {
 public:
  connection(net::stream_socket socket, std::shared_ptr<store_table> shared)
      : socket_(std::move(socket)),
        changed_(socket_.get_executor()),
        session_(
            std::move(shared),
            [this](std::string_view reply) {
              output_ += reply;
              changed_.notify();
            },
            own_address(socket_)) {}

  /// Serves the client until the connection ends. Errors concern only this client, and are ignored.
  asio::awaitable<void> serve() {
    core::scope tasks(socket_.get_executor());
    tasks.spawn(read_requests(tasks));
    tasks.spawn(write_replies());
    co_await tasks.join();
    shutdown(socket_.native_handle(), SHUT_RDWR);  // A forked child may hold the socket open.
  }

 private:
  asio::awaitable<void> read_requests(core::scope& tasks) {
    request_parser parser;
    std::string bytes(std::size_t{16} << 10, '\0');
    while (true) {
      const request_parser::status status = parser.next();
      if (status == request_parser::status::incomplete) {
        const std::size_t size = co_await socket_.async_read_some(asio::buffer(bytes));
        parser.feed({bytes.data(), size});
      } else if (status == request_parser::status::malformed ||
                 !session_.execute(parser.request())) {
        break;
      }
      // Wait for the replies to leave, so that a client which reads none cannot pile them up.
      while (writing_ || !output_.empty()) co_await changed_.wait();
    }
    tasks.end();
  }

  asio::awaitable<void> write_replies() {
    while (true) {
      while (output_.empty()) co_await changed_.wait();
      const std::string bytes = std::exchange(output_, {});
      writing_ = true;
      co_await net::write_all(socket_, bytes);
      writing_ = false;
      changed_.notify();
    }
  }

  net::stream_socket socket_;
  core::notifier changed_;
  std::string output_;
  bool writing_ = false;
  store_session session_;
};

/// Reads exactly `bytes`. Throws as soon as a byte differs, so that junk is dropped at once.
asio::awaitable<void> expect(net::stream_socket& socket, std::string bytes) {
  std::string input(bytes.size(), '\0');
  while (!bytes.empty()) {
    const std::size_t size = co_await socket.async_read_some(asio::buffer(input, bytes.size()));
    if (bytes.compare(0, size, input, 0, size) != 0) net::raise_protocol_error();
    bytes.erase(0, size);
  }
}

}  // namespace

store_server::store_server(core::scope& tasks, core::descriptor listener, const settings& opts,
                           const core::logger& log)
    : credentials_{opts.secret, std::string(store_audience)},
      is_private_(opts.is_private()),
      refusals_(log),
      acceptor_(tasks, std::move(listener), log) {
  acceptor_.open([this](net::acceptor::pending_connection& pending) { return serve(pending); });
}

asio::awaitable<void> store_server::serve(net::acceptor::pending_connection& pending) {
  co_await expect(pending.socket(), validation());
  // With no secret, only this check keeps other users and hosts from rewriting the keys.
  if (is_private_ && !leads_to_this_user(pending.socket())) {
    co_await expect(pending.socket(), probe());
    net::write_now(pending.socket(), core::encoder().put(store_kind::refused).bytes());
    refusals_.note(pending.socket());
    co_return;
  }
  if (!credentials_.secret.empty()) {
    co_await expect(pending.socket(), probe());
    pending.note_greeting();
    net::write_now(pending.socket(), core::encoder().put(store_kind::guarded).bytes());
    co_await pending.challenge(credentials_);
  }
  connection client(pending.admit(), store_);
  co_await client.serve();
}

}  // namespace convene::bootstrap
