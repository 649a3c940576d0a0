#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/discovery.hpp"
#include "core/scope.hpp"

namespace convene::bootstrap {

/// One rank's part in forming a group, from finding the coordinator to receiving the outcome.
class participant {
 public:
  /// Its tasks run in `tasks`, which they end if the bootstrap fails. `shared` must outlive it.
  participant(core::scope& tasks, store& shared, settings opts, member self,
              discovery::advertiser advertise, const core::logger& log);

  /// Waits until every rank has joined, and returns their addresses.
  asio::awaitable<std::vector<std::string>> gather();

  /// What every rank has proved. Its bootstrap id is unique to this group. Valid after `gather`.
  const net::credentials& credentials() const noexcept { return coordinator_->credentials; }

  /// Says that this rank is linked, and waits until all are. Returns each rank's `host`.
  asio::awaitable<std::vector<int>> conclude(int host);

  /// How this rank reaches the store's host, which a peer's unspecified address stands for. Valid
  /// after `gather`.
  const asio::ip::address& store_host() const noexcept { return discovery_.store_host(); }

  /// What it is waiting for, or was. `unlinked` are the ranks not yet linked to this.
  error why_incomplete(const std::vector<int>& unlinked, bool goes_on) const;

  /// Why it has not concluded, `after` this long.
  error timeout_error(std::chrono::nanoseconds after, const std::vector<int>& unlinked) const;

  /// Once its tasks have stopped: fails the bootstrap on the other ranks with `cause`.
  void abort(const error& cause);

 private:
  asio::awaitable<void> read_events();
  void on_message(const message& event);

  core::scope& tasks_;
  const member self_;
  core::notifier changed_;
  discovery discovery_;

  std::optional<coordinator_connection> coordinator_;
  std::vector<std::string> addresses_;
  int joined_ = 0;
  std::vector<int> hosts_;
  error failure_;
};

}  // namespace convene::bootstrap
