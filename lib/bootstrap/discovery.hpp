#pragma once

#include <functional>
#include <optional>
#include <string>

#include "bootstrap/coordinator.hpp"
#include "bootstrap/settings.hpp"
#include "bootstrap/store.hpp"

namespace convene::bootstrap {

/// A connection to a coordinator that has taken this rank's `hello`.
struct coordinator_connection {
  net::secure_stream connection;
  net::credentials credentials;
  message first;  ///< The first event of the coordinator's log, or its refusal.
};

/// Brings a rank to its group's coordinator, by way of the store. On rank 0 it also runs the
/// coordinator.
///
/// The store holds a single key for each group of each job, a `coordinator_address`. One left by an
/// earlier group leads nowhere, so a rank that finds one simply looks again.
class discovery {
 public:
  /// Opens the rank's listeners on that address, and returns what its peers need to reach them.
  using advertiser = std::function<std::string(const asio::ip::address&)>;

  /// Its tasks run in `tasks`. `shared` must outlive it.
  discovery(core::scope& tasks, store& shared, settings opts, member self, advertiser advertise,
            core::logger log);

  asio::awaitable<coordinator_connection> find();

  /// Every rank has joined, so the coordinator's address need not be kept in the store any longer.
  void note_all_found() noexcept { all_found_ = true; }

  /// Null except on rank 0.
  coordinator* own_coordinator() noexcept { return coordinator_ ? &*coordinator_ : nullptr; }
  bool coordinates() const noexcept { return coordinator_.has_value(); }

  /// Where it is looking, and what stands in the way.
  std::string status() const;

  /// A reason why ranks might not find this one, to follow a sentence; or nothing.
  std::string hint() const;

  const asio::ip::address& store_host() const noexcept { return store_host_; }

  /// Why the connection to the coordinator has ended.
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
  std::string own_address_;
  std::string why_not_found_;
  bool rank_0_is_silent_ = false;
  bool all_found_ = false;

  std::optional<net::keepalives> keepalives_;
  net::keepalives::key keepalive_key_ = 0;  // Pairs the two connections, at both ends.
  std::optional<coordinator_connection> found_;
};

}  // namespace convene::bootstrap
