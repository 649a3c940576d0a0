#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <convene/settings.hpp>

namespace convene {

class backend;

/// Who this rank is, where the group meets, and how it communicates.
class config {
 public:
  /// The most ranks that a group can have.
  static constexpr int max_size = 1024;

  /// Rank 0 of 1. Having a constructor keeps it clear of g++ 12's bug with aggregates in co_await.
  config();

  /// Reads the variables named below. With no launcher's variables set, it is rank 0 of 1.
  /// Blanks around a value and the case of a keyword are ignored, and an empty value is unset.
  /// Throws `exception` (`invalid_argument`), naming the variable, for a bad value.
  static config from_environment();

  int rank = 0;  ///< `RANK`
  int size = 1;  ///< `WORLD_SIZE`

  /// `MASTER_ADDR`: a name or an IPv4 or IPv6 address of rank 0's host, where the ranks meet.
  std::string host = "127.0.0.1";
  /// `MASTER_PORT`. A group of more than one rank needs it.
  std::uint16_t port = 0;

  /// Tells apart groups that meet at the same host and port at the same time.
  std::string name = "default";
  /// `CONVENE_SECRET`. Ranks cannot authenticate yet, so setting it is `unsupported`.
  std::string secret;
  /// `CONVENE_INTERFACE`: listen on this interface, not the one that routes to `host`.
  std::string network_interface;

  /// For collectives and `close` that have no timeout of their own.
  std::chrono::nanoseconds timeout = std::chrono::minutes(5);
  /// For `connect`.
  std::chrono::nanoseconds connect_timeout = std::chrono::seconds(60);
  /// The longest that a rank with nothing else to do waits for a peer to take its notices.
  std::chrono::nanoseconds liveness = std::chrono::seconds(10);

  /// There is no GPU backend yet, so setting it is `unsupported`.
  std::optional<int> cuda_device;
  /// Backends cannot be plugged in yet, so setting it is `unsupported`.
  std::shared_ptr<convene::backend> backend;

  link_kind link = link_kind::automatic;                 ///< `CONVENE_LINK`
  io_kind io = io_kind::automatic;                       ///< `CONVENE_IO`
  algorithm_kind algorithm = algorithm_kind::automatic;  ///< `CONVENE_ALGORITHM`
  log_level log = log_level::warning;                    ///< `CONVENE_LOG`

  /// `TORCHELASTIC_USE_AGENT_STORE`: a launcher serves the store, so rank 0 does not.
  bool external_store = false;
};

}  // namespace convene
