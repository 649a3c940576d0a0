#pragma once

#include <cstdint>
#include <string>

#include "core/descriptor.hpp"

namespace convene::run {

/// Binds a port so that the kernel gives it to nobody else. Rank 0 can still listen on it.
class port_reservation {
 public:
  /// `host` is a name or an address of this host. A `wanted` of 0 is any free port.
  port_reservation(std::string host, std::uint16_t wanted);

  std::uint16_t port() const noexcept { return port_; }

 private:
  core::descriptor socket_;
  std::uint16_t port_ = 0;
};

}  // namespace convene::run
