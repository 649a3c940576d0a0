#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/addresses.hpp"
#include "bootstrap/settings.hpp"
#include "bootstrap/store_client.hpp"
#include "bootstrap/store_server.hpp"

namespace convene::bootstrap {

/// An address may be stale and its host gone, so one try times out long before the bootstrap does.
inline constexpr std::chrono::seconds connect_timeout(4);

/// For a `catch` block: a failed connection is worth another try, and this says why it has failed.
/// It rethrows our own errors, which are final, and running out of something.
std::string reason_to_retry(const std::system_error& e);

/// Connects a rank to the store, which rank 0 serves unless somebody else does, and works out where
/// the rank must listen for its peers.
///
/// The others may know the store's host by an address that it does not know itself by, as when it
/// calls itself `localhost`. Its ranks then listen on every interface, and give their address as
/// unspecified, which a peer takes to mean the store's host.
class store_locator {
 public:
  /// Its tasks run in `tasks`. `opts` must outlive it.
  store_locator(core::scope& tasks, const settings& opts, bool is_rank_0, core::logger log);

  /// One try. Throws `std::system_error`, and `exception` if no later try can succeed.
  asio::awaitable<store_client> reach();

  /// What the try in progress is waiting for; empty if it is nothing of note.
  std::string_view delay() const noexcept { return delay_; }

  bool serves() const noexcept { return server_.has_value(); }

  /// Whether the store's address is one of this host's. Valid after `reach`.
  bool leads_here() const noexcept { return leads_here_; }

  /// Whether it serves the store although the host's address is not one of its own.
  bool is_behind_proxy() const noexcept { return serves() && !leads_here_; }

  /// For a connection from `reach`. Throws `exception` for an unknown interface.
  asio::ip::address listening_address(store_client& store);

 private:
  using endpoints = std::vector<core::tcp::endpoint>;

  asio::awaitable<store_client> reach_job_store();
  asio::awaitable<store_client> open_any(const endpoints& candidates);
  asio::awaitable<store_client> open_taken_port(const endpoints& candidates);
  asio::awaitable<store_client> open_far_store(const endpoints& candidates);
  void classify(const endpoints& found);
  bool serve(const endpoints& found);
  asio::awaitable<void> retry_marker();
  void note_listener(const asio::ip::address& address);
  [[noreturn]] void raise_taken(std::string_view finding) const;

  core::scope& tasks_;
  const settings& settings_;
  const bool is_rank_0_;
  const core::logger log_;
  host_resolver resolver_;
  core::descriptor marker_;  // Declared first, so that it outlives the server's listener.
  std::optional<store_server> server_;
  std::string_view delay_;
  core::time_point taken_since_ = core::never;
  core::time_point far_since_ = core::never;
  bool warned_ = false;
  bool has_tried_ = false;

  bool leads_here_ = false;    // The host's address is this host's own.
  bool is_ambiguous_ = false;  // Other hosts may know this one by another address.
};

}  // namespace convene::bootstrap
