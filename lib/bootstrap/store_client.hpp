#pragma once

#include <string>

#include "core/net.hpp"

namespace convene::bootstrap {

/// A client of our store or of PyTorch's. Its functions throw `std::system_error` if the connection
/// fails. Keys are named as a PyTorch user would name them.
class store_client {
 public:
  explicit store_client(core::stream_socket socket) noexcept : socket_(std::move(socket)) {}

  /// Must come first. Throws `exception` (`unauthorized`), which calls the store `whom`, if it is
  /// one of ours and its secret is not `secret`. A store that is `external` may also have none.
  asio::awaitable<void> open(std::string secret, bool external, std::string whom);
  void close() { socket_.close(); }

  asio::awaitable<void> set(std::string_view key, std::string_view value);

  /// Waits until `key` exists, and returns its value.
  asio::awaitable<std::string> get(std::string_view key);

  /// The value of `key`, or an empty one if it is absent.
  asio::awaitable<std::string> peek(std::string_view key);

  /// Stores `desired` if the value is `expected`, or is absent and `expected` is empty. Returns
  /// whether the value is now `desired`.
  asio::awaitable<bool> compare_set(std::string_view key, std::string_view expected,
                                    std::string_view desired);

  /// Whether the store is convene's, and not a launcher's.
  bool is_ours() const noexcept { return is_ours_; }

  /// The address at which the store's host has taken this connection, as far as can be told.
  asio::awaitable<asio::ip::address> host_address();

  asio::ip::address remote_address() {
    return core::remote_endpoint(socket_.native_handle()).address();
  }
  asio::ip::address local_address() {
    return core::local_endpoint(socket_.native_handle()).address();
  }

 private:
  asio::awaitable<std::string> read_string();

  core::stream_socket socket_;
  bool is_ours_ = false;
};

}  // namespace convene::bootstrap
