#pragma once

#include <cstddef>
#include <memory>

#include <asio/cancellation_type.hpp>

#include <convene/error.hpp>

namespace convene::detail {

class pending_state;
struct witness;

/// A parked handler, with its type erased. Exactly one of its two functions is called, and frees
/// it.
class completion {
 public:
  completion(const completion&) = delete;
  completion& operator=(const completion&) = delete;

  /// Calls the handler with `result`, on the handler's executor.
  virtual void complete() = 0;

  /// Destroys the handler uncalled.
  virtual void destroy() noexcept = 0;

  /// If the token was `eager`.
  virtual std::weak_ptr<pending_state> eager_state() const noexcept { return {}; }

  error result;
  completion* next = nullptr;
  witness* observed = nullptr;  ///< Set if anybody wants to hear of its end.

 protected:
  completion() = default;
  ~completion() = default;
};

// For an `observed` one, just before its handler is called or destroyed.
void report_end(completion& call, std::size_t bytes_yielded) noexcept;
void report_destruction(completion& call) noexcept;

/// A terminal cancellation whose emitter is about to free the buffers: the operation has let go of
/// them by the time `emit` returns.
inline constexpr auto abandon_buffers =
    asio::cancellation_type::terminal | static_cast<asio::cancellation_type>(1U << 31U);

/// A cancelled operation may have written part of its output, so `total` cannot be honoured.
constexpr bool cancels(asio::cancellation_type type) noexcept {
  return (type & (asio::cancellation_type::terminal | asio::cancellation_type::partial)) !=
         asio::cancellation_type::none;
}

}  // namespace convene::detail
