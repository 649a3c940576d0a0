#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/scope.hpp"
#include "rendezvous/coordinator.hpp"
#include "rendezvous/store_client.hpp"

namespace convene::rendezvous {

struct meeting_place {
  std::string host;
  std::uint16_t port = 0;
  std::string name;
  std::string network_interface;
  bool external_store = false;
};

/// One rank's part in forming a group.
///
/// The store holds a single key for the group: where its coordinator listens, and a random number.
/// A key left by an earlier group leads nowhere, so a rank that finds one simply looks again.
class meeting {
 public:
  /// Opens the rank's listeners on that address, and returns what its peers need to reach them.
  using advertiser = std::function<std::string(const asio::ip::address&)>;

  /// Its tasks run in `tasks`, which they end if the meeting fails.
  meeting(core::scope& tasks, meeting_place place, member self, advertiser advertise);

  /// Waits until every rank has come, and returns their addresses.
  asio::awaitable<std::vector<std::string>> gather();

  /// Known to the members only. Valid after `gather`.
  std::uint64_t number() const noexcept { return number_; }

  /// Says that this rank is linked, and waits until all are. Returns whether all said `one_host`.
  asio::awaitable<bool> conclude(bool one_host);

  /// Why it has not concluded, `after` this long. `unlinked` are the ranks not yet linked to this.
  error lateness(std::chrono::nanoseconds after, const std::vector<int>& unlinked) const;

  /// Once its tasks have stopped: tells the other ranks why this one gives up.
  void abandon(const error& cause);

 private:
  asio::awaitable<store_client> reach_store();
  bool host_store(const std::vector<core::tcp::endpoint>& endpoints);
  asio::awaitable<void> find_coordinator();
  asio::awaitable<void> try_store();
  asio::awaitable<void> try_coordinator(std::string notice);
  asio::awaitable<void> keep_published(store_client store);
  asio::awaitable<void> listen();
  void hear(const std::string& message);
  std::string key() const { return "convene/" + place_.name; }

  core::scope& tasks_;
  const meeting_place place_;
  member self_;
  advertiser advertise_;
  core::notifier changed_;

  bool hosts_store_ = false;
  std::optional<coordinator> coordinator_;
  std::string own_notice_;  // The key's value for our coordinator.
  std::string obstacle_;    // Why the coordinator has not been found.

  std::optional<core::tcp::socket> socket_;  // To the coordinator, once it has answered.
  std::uint64_t number_ = 0;
  std::vector<std::string> addresses_;
  int joined_ = 0;
  std::optional<bool> one_host_;
  error verdict_;
};

}  // namespace convene::rendezvous
