#pragma once

#include <string>

#include "core/net.hpp"

namespace convene::rendezvous {

/// A client of our store or of PyTorch's. Its functions throw `std::system_error` if the connection
/// fails. Keys are named as a PyTorch user would name them.
class store_client {
 public:
  explicit store_client(core::tcp::socket socket) noexcept : socket_(std::move(socket)) {}

  /// Must come first.
  asio::awaitable<void> validate();

  asio::awaitable<bool> contains(std::string_view key);
  asio::awaitable<void> set(std::string_view key, std::string_view value);

  /// Waits until `key` exists, and returns its value.
  asio::awaitable<std::string> get(std::string_view key);

  /// Stores `desired` if the value is `expected`, or is absent and `expected` is empty. Returns
  /// whether the value is now `desired`.
  asio::awaitable<bool> compare_set(std::string_view key, std::string_view expected,
                                    std::string_view desired);

  /// Returns only by throwing, when the store goes away.
  asio::awaitable<void> watch();

  asio::ip::address local_address() const { return socket_.local_endpoint().address(); }

 private:
  asio::awaitable<std::string> read_string();

  core::tcp::socket socket_;
};

}  // namespace convene::rendezvous
