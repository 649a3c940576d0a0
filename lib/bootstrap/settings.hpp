#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include <convene/settings.hpp>

namespace convene::bootstrap {

/// The part of `config`, and of the launcher's environment, that the bootstrap uses.
struct settings {
  /// Whether the group admits only this user on rank 0's host: security is on, with no secret.
  bool is_private() const noexcept { return secret.empty() && security != security_kind::none; }

  std::string host;
  std::uint16_t port = 0;
  std::string job;  ///< Ranks of different jobs never form a group. It may be empty.
  /// The launcher's job id if the store is on that job's Unix socket; empty if at `host:port`.
  std::string job_socket;
  bool on_one_host = false;  ///< The launcher says that all ranks are on this host.
  std::string name;          ///< The group's name within its job.
  int attempt = 0;           ///< How many times the job has been restarted.
  std::string secret;        ///< Empty if none was given, or if `security` is `none`.
  security_kind security = security_kind::encrypt;
  std::string network_interface;
  bool external_store = false;  ///< Another program serves the store, so rank 0 does not.
  std::chrono::nanoseconds liveness{};
};

}  // namespace convene::bootstrap
