#pragma once

#include <cstddef>
#include <memory>

#include <asio/cancellation_type.hpp>

#include <convene/error.hpp>

namespace convene::detail {

class pending_state;
struct trace_span;

/// The `pending` that a handler completes, if the token was `eager` or an adaptor of `eager`.
struct eager_link {
  std::weak_ptr<pending_state> state;
  /// False if this operation is a step of a user's own Asio operation, so that more may follow.
  bool is_last_step = false;
};

/// A stored completion handler, with its type erased. Its owner must call exactly one of `complete`
/// and `destroy`, either of which frees the object.
class completion {
 public:
  completion(const completion&) = delete;
  completion& operator=(const completion&) = delete;

  /// Calls the handler with `result`, on the handler's executor.
  virtual void complete() = 0;

  /// Destroys the handler uncalled.
  virtual void destroy() noexcept = 0;

  /// The handler's `pending`, if it has one.
  virtual eager_link eager() const noexcept { return {}; }

  error result;
  completion* next = nullptr;      ///< A link in the poller's queue of finished handlers.
  trace_span* observed = nullptr;  ///< Set if the call is observed. Reporting its end frees it.

 protected:
  completion() = default;
  ~completion() = default;
};

// These report the end of an `observed` call, just before its handler is called or destroyed.
void report_end(completion& call, std::size_t bytes_yielded) noexcept;
void report_destruction(completion& call) noexcept;

/// Tells a cancellation handler whether the signal comes from dropping a `pending`. If so, the
/// operation must release its buffers before the handler returns. This is a thread-local flag, not
/// a cancellation type, since Asio's composed operations forward only the types that they know.
bool is_dropping() noexcept;

/// Whether `call` is a step of a user's own Asio operation whose `pending` has been dropped. Such a
/// step must not touch its buffers, which may have been freed.
bool was_dropped(const completion& call) noexcept;

/// A cancelled operation may have written part of its output, so `total` cannot be honoured.
inline constexpr asio::cancellation_type terminal_or_partial =
    asio::cancellation_type::terminal | asio::cancellation_type::partial;

}  // namespace convene::detail
