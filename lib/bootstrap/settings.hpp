#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include <convene/settings.hpp>

namespace convene::bootstrap {

struct settings {
  /// Whether only this user's processes on rank 0's host are let in.
  bool is_private() const noexcept { return secret.empty() && security != security_kind::none; }

  std::string host;
  std::uint16_t port = 0;
  std::string job;  ///< Ranks of different jobs never form a group. It may be empty.
  /// If not empty, it names the store's socket in place of `host` and `port`.
  std::string job_socket;
  bool on_one_host = false;  ///< The launcher has said so.
  std::string name;
  int attempt = 0;
  std::string secret;  ///< Empty with no security.
  security_kind security = security_kind::encrypt;
  std::string network_interface;
  bool external_store = false;
  std::chrono::nanoseconds liveness{};
};

}  // namespace convene::bootstrap
