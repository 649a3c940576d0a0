#pragma once

#include <functional>
#include <optional>
#include <string>

#include "bootstrap/coordinator.hpp"
#include "bootstrap/settings.hpp"
#include "bootstrap/store.hpp"

namespace convene::bootstrap {

/// An authenticated connection to a coordinator that has answered this rank's `hello`.
struct coordinator_connection {
  net::secure_stream connection;
  net::credentials credentials;
  message first;  ///< The first event of the coordinator's log, or its refusal.
};

/// Finds the group's coordinator through the store, and connects to it. On rank 0 it also starts
/// and owns the coordinator, and publishes its address.
///
/// The store holds one `coordinator_address` for each group of each job. An earlier group may have
/// left a stale one, so a rank that cannot connect to that address reads the key again.
class discovery {
 public:
  /// Opens the rank's listeners at the given address, and returns the text for `member::address`.
  using advertiser = std::function<std::string(const asio::ip::address&)>;

  /// Its coroutines run in `tasks`. `shared` must outlive the `discovery`.
  discovery(core::scope& tasks, store& shared, settings opts, member self, advertiser advertise,
            core::logger log);

  /// Retries until a coordinator answers or an error is final. It has no timeout of its own.
  asio::awaitable<coordinator_connection> find();

  /// Every rank has joined, so the coordinator's address need not be kept in the store any longer.
  void note_all_found() noexcept { all_found_ = true; }

  /// Null except on rank 0.
  coordinator* own_coordinator() noexcept { return coordinator_ ? &*coordinator_ : nullptr; }
  bool coordinates() const noexcept { return coordinator_.has_value(); }

  /// For error messages: where the store is, and why no coordinator has been found yet.
  std::string status() const;

  /// A suffix for an error message, on why other ranks might not find this one. May be empty.
  std::string hint() const;

  const asio::ip::address& store_host() const noexcept { return store_host_; }

  /// Call it when the connection to the coordinator has ended. Returns the `peer_lost` error.
  asio::awaitable<error> loss_of_rank_0() {
    return loss_of(0, self_.rank, *keepalives_, keepalive_key_);
  }

 private:
  asio::awaitable<void> try_store();
  asio::awaitable<void> lead(std::unique_ptr<store::connection> client, std::string replaced);
  asio::awaitable<void> keep_published(std::unique_ptr<store::connection> client);
  asio::awaitable<void> try_coordinator(std::string text, asio::awaitable<void> limit);
  asio::awaitable<void> connect_to(const coordinator_address& where,
                                   std::optional<coordinator_connection>& made);
  asio::awaitable<message> send_hello(net::secure_stream& connection);
  asio::awaitable<void> until_replaced(store::connection& client, std::string text);
  void fail_if_out_of_reach(const coordinator_address& where) const;
  void note_silence(const coordinator_address& where, std::string_view reason);
  [[noreturn]] void raise_superseded(const coordinator_address& newer) const;

  core::scope& tasks_;
  const settings settings_;
  const std::string key_;
  member self_;
  advertiser advertise_;
  const core::logger log_;

  store& store_;
  bool store_is_on_this_host_ = true;
  asio::ip::address store_host_ = asio::ip::address_v4::loopback();
  std::optional<secret_server> secret_server_;
  std::optional<coordinator> coordinator_;
  std::string own_address_;  // Rank 0's `coordinator_address`, as it is published.
  std::string why_not_found_;
  bool rank_0_is_silent_ = false;  // The last `connect_to` was cancelled before it finished.
  bool all_found_ = false;

  std::optional<net::keepalives> keepalives_;
  net::keepalives::key keepalive_key_ = 0;  // Pairs the two connections, at both ends.
  std::optional<coordinator_connection> found_;
};

}  // namespace convene::bootstrap
