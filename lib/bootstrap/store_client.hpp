#pragma once

#include <string>

#include "bootstrap/store.hpp"
#include "net/socket.hpp"

namespace convene::bootstrap {

/// A connection to convene's store or to PyTorch's. Keys are named as in PyTorch's Python API.
class store_client final : public store::connection {
 public:
  explicit store_client(net::stream_socket socket) noexcept : socket_(std::move(socket)) {}

  /// Greets the store and authenticates; call it first. Throws `exception` (`unauthorized`), naming
  /// the store as `whom`, if the store is convene's and does not have the same `secret`. An
  /// `external` store may also have no secret.
  asio::awaitable<void> open(std::string secret, bool external, std::string whom);

  asio::awaitable<void> set(std::string_view key, std::string_view value) override;
  asio::awaitable<std::string> get(std::string_view key) override;
  asio::awaitable<std::string> peek(std::string_view key) override;
  asio::awaitable<bool> compare_set(std::string_view key, std::string_view expected,
                                    std::string_view desired) override;
  void close() override { socket_.close(); }

  /// Whether the store is convene's, and not a launcher's.
  bool is_ours() const noexcept { return is_ours_; }

  /// The store host's address, as convene's store reports it, which sees through a proxy. Falls
  /// back on `remote_address` for PyTorch's store, or if the report is a loopback address.
  asio::awaitable<asio::ip::address> store_host() override;

  asio::ip::address remote_address() {
    return net::remote_endpoint(socket_.native_handle()).address();
  }
  asio::ip::address local_address() {
    return net::local_endpoint(socket_.native_handle()).address();
  }

 private:
  asio::awaitable<std::string> read_string();

  net::stream_socket socket_;
  bool is_ours_ = false;
};

}  // namespace convene::bootstrap
