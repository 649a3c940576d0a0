#include "rendezvous/store_server.hpp"

#include "core/scope.hpp"
#include "rendezvous/store.hpp"

namespace convene::rendezvous {
namespace {

class connection {
 public:
  connection(core::tcp::socket socket, std::shared_ptr<store> shared)
      : socket_(std::move(socket)),
        changed_(socket_.get_executor()),
        session_(std::move(shared), [this](std::string_view reply) {
          output_ += reply;
          changed_.notify();
        }) {}

  /// Whatever ends a connection concerns only that client.
  asio::awaitable<void> serve() {
    core::scope tasks(socket_.get_executor());
    tasks.spawn(read_requests(tasks));
    tasks.spawn(write_replies());
    co_await tasks.join();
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
      // A client that does not read its replies is not served further.
      while (writing_ || !output_.empty()) co_await changed_.wait();
    }
    tasks.end();
  }

  asio::awaitable<void> write_replies() {
    while (true) {
      while (output_.empty()) co_await changed_.wait();
      const std::string bytes = std::exchange(output_, {});
      writing_ = true;
      co_await core::write_all(socket_, bytes);
      writing_ = false;
      changed_.notify();
    }
  }

  core::tcp::socket socket_;
  core::notifier changed_;
  std::string output_;
  bool writing_ = false;
  store::session session_;
};

asio::awaitable<void> serve_client(core::tcp::socket socket, std::shared_ptr<store> shared) {
  connection client(std::move(socket), std::move(shared));
  co_await client.serve();
}

asio::awaitable<void> accept_clients(core::tcp::acceptor& listener, core::scope& clients) {
  const auto shared = std::make_shared<store>();
  while (true) {
    core::tcp::socket socket = co_await core::accept(listener);
    clients.spawn(serve_client(std::move(socket), shared));
  }
}

}  // namespace

asio::awaitable<void> serve_store(core::tcp::acceptor listener) {
  core::scope clients(listener.get_executor());
  clients.spawn(accept_clients(listener, clients));
  const error cause = co_await clients.join();
  throw exception(cause);
}

}  // namespace convene::rendezvous
