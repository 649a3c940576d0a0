#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/addresses.hpp"
#include "bootstrap/settings.hpp"
#include "bootstrap/store_client.hpp"
#include "bootstrap/store_server.hpp"

namespace convene::bootstrap {

/// The store at `MASTER_ADDR` and `MASTER_PORT`, or on the job's socket. It speaks the protocol of
/// PyTorch's TCPStore. On rank 0, `connect` first starts the server, unless another process has.
///
/// The store's host may not know the address by which other hosts reach it, as when its own name
/// resolves to loopback. Its ranks then listen on every interface, and advertise the unspecified
/// address, which a peer replaces with its own address for the store's host.
class tcp_store final : public store {
 public:
  /// Its coroutines run in `tasks`. `opts` must outlive the store.
  tcp_store(core::scope& tasks, const settings& opts, bool is_rank_0, core::logger log);

  asio::awaitable<std::unique_ptr<connection>> connect() override;
  std::string where() const override;
  std::string_view delay() const noexcept override { return delay_; }
  std::string doubt() const override;

 private:
  using endpoints = std::vector<net::tcp::endpoint>;

  asio::awaitable<store_client> reach();
  asio::ip::address listening_address(store_client& client);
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
  core::descriptor marker_;  // From `make_store_marker`. Declared first, to outlive `server_`.
  std::optional<store_server> server_;
  std::optional<asio::ip::address> listens_at_;  // A rank opens its listeners only once.
  std::string_view delay_;
  core::time_point taken_since_ = core::never;  // When `open_taken_port` began to fail.
  core::time_point far_since_ = core::never;    // When `open_far_store` was first called.
  bool warned_ = false;
  bool has_tried_ = false;

  bool leads_here_ = false;    // The store's host name resolves to an address of this host.
  bool is_ambiguous_ = false;  // Other hosts may know this host by another address.
};

}  // namespace convene::bootstrap
