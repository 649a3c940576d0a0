#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <asio/awaitable.hpp>
#include <asio/ip/address.hpp>

namespace convene::bootstrap {

/// A key-value store that all the ranks of a group can reach before they know of each other. Rank 0
/// publishes its coordinator's address there, and nothing else of the bootstrap passes through it.
///
/// All functions here run on the bootstrap's strand, and may be cancelled. They throw convene's
/// `exception` for a final error, and another `std::system_error` if reconnecting may help.
class store {
 public:
  /// Only one operation may be in flight on a connection.
  class connection {
   public:
    virtual ~connection() = default;

    virtual asio::awaitable<void> set(std::string_view key, std::string_view value) = 0;

    /// Waits until `key` exists, and returns its value.
    virtual asio::awaitable<std::string> get(std::string_view key) = 0;

    /// The value of `key`, or an empty one if it is absent.
    virtual asio::awaitable<std::string> peek(std::string_view key) = 0;

    /// Stores `desired` if the value is `expected`, or is absent and `expected` is empty. Returns
    /// whether the value is now `desired`. It need not wake a `get`.
    virtual asio::awaitable<bool> compare_set(std::string_view key, std::string_view expected,
                                              std::string_view desired) = 0;

    /// Returns the address at which this rank reaches the store's host. It may ask the store.
    virtual asio::awaitable<asio::ip::address> store_host() {
      co_return asio::ip::address_v4::loopback();
    }

    /// Call it after an operation has failed or been cancelled. Later operations may then fail.
    virtual void close() = 0;

    /// Where this rank should listen for its peers. If that is the unspecified address, each peer
    /// connects to its own `store_host` instead.
    asio::ip::address listening_address = asio::ip::address_v4::loopback();
    bool is_on_this_host = true;    ///< The store runs on this rank's host.
    bool has_other_rank_0 = false;  ///< Another process serves the store, as some group's rank 0.
  };

  virtual ~store() = default;

  /// Makes one attempt to connect. Several connections may be open at once.
  virtual asio::awaitable<std::unique_ptr<connection>> connect() = 0;

  // The rest supply text for the log and the errors of a bootstrap that is slow or has failed.

  /// Where the store is, such as "node1 port 29500".
  virtual std::string where() const = 0;

  /// What the `connect` in progress is waiting for. May be empty.
  virtual std::string_view delay() const noexcept { return {}; }

  /// Why the other ranks might not find the store that this rank serves. May be empty.
  virtual std::string doubt() const { return {}; }
};

}  // namespace convene::bootstrap
