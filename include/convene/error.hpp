#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <utility>
#include <vector>

#include <asio/disposition.hpp>

namespace convene {

/// Why an operation failed.
enum class errc {
  invalid_argument = 1,  ///< A call or a setting was wrong, here or on another rank.
  mismatch,              ///< Ranks disagree about an operation or about the group.
  cancelled,             ///< The operation was cancelled, here or on another rank.
  timed_out,             ///< The operation's time ran out, here or on another rank.
  peer_lost,             ///< A rank's process or connection ended without a goodbye.
  closed,                ///< This rank, or one that the operation needs, has left.
  aborted,               ///< The communicator was aborted.
  unsupported,           ///< The request is well formed, but cannot be served.
  limit_exceeded,        ///< A stated limit, or one of the system's, was reached.
  unauthorized,          ///< A peer failed to prove that it belongs to the group.
  backend_failure,       ///< The system, or a library underneath, failed.
  no_quorum,             ///< Too few members are within reach for a `shrink` to go on.
};

const std::error_category& error_category() noexcept;

inline std::error_code make_error_code(errc code) noexcept {
  return {static_cast<int>(code), error_category()};
}

}  // namespace convene

template <>
struct std::is_error_code_enum<convene::errc> : std::true_type {};

namespace convene {

/// The outcome of an operation: empty on success, otherwise a code, a message and the ranks that
/// it concerns. It is immutable and pointer-sized; copies share their text, across threads too.
class error {
 public:
  error() noexcept = default;

  /// An empty `message` becomes the code's own. A zero `code` makes an empty error.
  explicit error(std::error_code code, std::string message = {}, std::vector<int> ranks = {});

  error(const error& other) noexcept : state_(other.state_) {
    if (state_ != nullptr) retain();
  }
  error(error&& other) noexcept : state_(std::exchange(other.state_, nullptr)) {}
  error& operator=(error other) noexcept {
    std::swap(state_, other.state_);
    return *this;
  }
  ~error() {
    if (state_ != nullptr) release();
  }

  /// Whether the operation failed.
  explicit operator bool() const noexcept { return state_ != nullptr; }

  std::error_code code() const noexcept;

  /// Names the operation, the cause and the ranks. Valid while this error or a copy lives.
  std::string_view message() const noexcept;

  /// The ranks that were lost, late, cancelling or different.
  std::span<const int> ranks() const noexcept;

  friend bool operator==(const error& e, errc code) noexcept { return e.code() == code; }

 private:
  struct state;

  void retain() const noexcept;
  void release() noexcept;

  state* state_ = nullptr;
};

/// What a bare `co_await`, a future or a synchronous call throws. `what()` is the error's message.
class exception : public std::system_error {
 public:
  explicit exception(convene::error e);

  const convene::error& error() const noexcept { return error_; }
  const char* what() const noexcept override;

 private:
  convene::error error_;
};

}  // namespace convene

template <>
struct asio::disposition_traits<convene::error> {
  static bool not_an_error(const convene::error& e) noexcept { return !e; }

  [[noreturn]] static void throw_exception(convene::error e) {
    throw convene::exception(std::move(e));
  }

  static std::exception_ptr to_exception_ptr(convene::error e) noexcept {
    return e ? std::make_exception_ptr(convene::exception(std::move(e))) : nullptr;
  }
};
