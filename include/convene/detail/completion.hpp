#pragma once

#include <cstddef>
#include <memory>

#include <asio/cancellation_type.hpp>

#include <convene/error.hpp>

namespace convene::detail {

class pending_state;
struct trace_span;

/// The `pending` that a handler leads to, if its token was `eager` or an adaptor of that.
struct eager_link {
  std::weak_ptr<pending_state> state;
  /// False if other steps may follow this operation, as in a composed one.
  bool is_last_step = false;
};

/// A stored handler, with its type erased. Exactly one of `complete` and `destroy` is called, and
/// frees it.
class completion {
 public:
  completion(const completion&) = delete;
  completion& operator=(const completion&) = delete;

  /// Calls the handler with `result`, on the handler's executor.
  virtual void complete() = 0;

  /// Destroys the handler uncalled.
  virtual void destroy() noexcept = 0;

  /// Only before `complete` and `destroy`.
  virtual eager_link eager() const noexcept { return {}; }

  error result;
  completion* next = nullptr;
  trace_span* observed = nullptr;  ///< Set if its end is to be reported.

 protected:
  completion() = default;
  ~completion() = default;
};

// For an `observed` completion, just before its handler is called or destroyed.
void report_end(completion& call, std::size_t bytes_yielded) noexcept;
void report_destruction(completion& call) noexcept;

/// For a cancellation handler: whether the signal comes from a `pending` that is being dropped. The
/// operation must then have let go of its buffers by the time the handler returns. It is a property
/// of the thread, since Asio's composed operations pass on only the types that they know.
bool is_dropping() noexcept;

/// Whether `call` is a step of a user's own Asio operation whose `pending` has been dropped.
bool was_dropped(const completion& call) noexcept;

/// A cancelled operation may have written part of its output, so `total` cannot be honoured.
inline constexpr asio::cancellation_type terminal_or_partial =
    asio::cancellation_type::terminal | asio::cancellation_type::partial;

}  // namespace convene::detail
