#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/discovery.hpp"
#include "core/scope.hpp"

namespace convene::bootstrap {

/// One rank's client of the coordinator, from finding it to receiving the outcome. `connect` calls
/// `gather`, links to the peers, and then calls `conclude`, all on the strand of `tasks`.
class participant {
 public:
  /// Its coroutines run in `tasks`, and end that scope on a failure. `shared` must outlive it.
  participant(core::scope& tasks, store& shared, settings opts, member self,
              discovery::advertiser advertise, const core::logger& log);

  /// Waits until every rank has joined, and returns their addresses.
  asio::awaitable<std::vector<std::string>> gather();

  /// What every rank has proved to the coordinator, with the bootstrap id. Valid after `gather`.
  const net::credentials& credentials() const noexcept { return coordinator_->credentials; }

  /// The ranks that have said that they have no GPU. Valid after `gather`.
  const std::vector<int>& without_gpu() const noexcept { return without_gpu_; }

  /// Reports that this rank is linked, and waits until all are. `host` is the lowest rank that
  /// shares memory with this one. Returns every rank's `host`.
  asio::awaitable<std::vector<int>> conclude(int host);

  /// How this rank reaches the store's host, which a peer's unspecified address stands for. Valid
  /// after `gather`.
  const asio::ip::address& store_host() const noexcept { return discovery_.store_host(); }

  /// Describes what the bootstrap still lacks. `unlinked` are the ranks with no link to this one.
  /// `is_waiting` words it as a progress report, and not as a failure.
  error why_incomplete(const std::vector<int>& unlinked, bool is_waiting) const;

  /// The error for a bootstrap that has timed out `after` this long.
  error timeout_error(std::chrono::nanoseconds after, const std::vector<int>& unlinked) const;

  /// Call it after `tasks` has ended. Fails the bootstrap on the other ranks with `cause`.
  void abort(const error& cause);

 private:
  asio::awaitable<void> read_events();
  void on_message(const message& event);

  core::scope& tasks_;
  const member self_;
  core::notifier changed_;
  discovery discovery_;

  std::optional<coordinator_connection> coordinator_;
  std::vector<std::string> addresses_;  // Empty for each rank that has not joined.
  int joined_ = 0;
  std::vector<int> without_gpu_;
  std::vector<int> hosts_;  // Empty until all ranks are linked.
  error failure_;
};

}  // namespace convene::bootstrap
