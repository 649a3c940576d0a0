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
/// Its functions, and its connections', run on the bootstrap's strand and may be cancelled. They
/// throw `std::system_error` if it is worth connecting again, and `exception` if not.
class store {
 public:
  /// One operation runs on it at a time.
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

    /// Call after an operation has failed or been cancelled. Later ones may then fail too.
    virtual void close() = 0;

    /// Where this rank should listen for its peers. If that is every interface, its peers reach it
    /// at their own `store_host`.
    asio::ip::address listening_address = asio::ip::address_v4::loopback();
    asio::ip::address store_host = asio::ip::address_v4::loopback();

    bool is_on_this_host = true;
    bool has_other_rank_0 = false;  ///< Another process serves it, as the rank 0 of some group.
  };

  virtual ~store() = default;

  /// One try. Several connections may be open at once.
  virtual asio::awaitable<std::unique_ptr<connection>> connect() = 0;

  // For the messages of a bootstrap that is slow or has failed.

  /// Where the store is, such as "node1 port 29500".
  virtual std::string where() const = 0;

  /// What the `connect` in progress is waiting for; empty if it is nothing of note.
  virtual std::string_view delay() const noexcept { return {}; }

  /// Why the other ranks might not find the store that this rank serves; or nothing.
  virtual std::string doubt() const { return {}; }
};

}  // namespace convene::bootstrap
