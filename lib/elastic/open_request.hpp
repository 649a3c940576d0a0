#pragma once

#include <memory>
#include <optional>

#include <convene/join_request.hpp>

#include "elastic/connection.hpp"

namespace convene::detail {

/// The connection of a `join_request`. Destroying it declines the request, unless it is answered.
class open_request {
 public:
  open_request(elastic::other_root caller, asio::any_io_executor on,
               std::shared_ptr<const config> given) noexcept
      : executor(std::move(on)), settings(std::move(given)), caller_(std::move(caller)) {}
  open_request(const open_request&) = delete;
  open_request& operator=(const open_request&) = delete;
  ~open_request() { is_with_admit ? refuse(error(errc::closed)) : decline({}); }

  static join_request make_handle(std::shared_ptr<open_request> open);

  bool is_answered() const noexcept { return !caller_; }

  // Each of these answers the request. The first two do nothing if it has been answered.

  void decline(std::string_view reason) noexcept;

  /// Tells the caller that `admit` has failed with `cause`. If that is only because the group is
  /// unusable, the caller calls again, since the group may soon be mended.
  void refuse(const error& cause) noexcept;

  /// Hands the connection over. Requires that the request has not been answered.
  elastic::other_root take() noexcept { return *std::exchange(caller_, std::nullopt); }

  /// Set once it has been passed to `admit`. If that never runs, the caller should call again.
  bool is_with_admit = false;

  // The acceptor's, for a process that admits on its own.
  const asio::any_io_executor executor;
  const std::shared_ptr<const config> settings;

 private:
  std::optional<elastic::other_root> caller_;
};

}  // namespace convene::detail
