#pragma once

// Growing a group, and pairing two services. See also `communicator::admit` and `join`.

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <asio/any_completion_handler.hpp>
#include <asio/any_io_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/deferred.hpp>

#include <convene/communicator.hpp>
#include <convene/config.hpp>
#include <convene/join_request.hpp>

namespace convene {
namespace detail {

class acceptor_state;
using accept_signature = void(error, join_request);

class initiate_accept {
 public:
  using executor_type = asio::any_io_executor;

  /// Throws `exception` if `state` is null.
  explicit initiate_accept(std::shared_ptr<acceptor_state> state);

  executor_type get_executor() const noexcept;

  void operator()(asio::any_completion_handler<accept_signature> handler, options opts) const;

 private:
  std::shared_ptr<acceptor_state> state_;
};

}  // namespace detail

/// A port at which other processes ask to `join`. It belongs to no communicator, so any member may
/// open one. It can be moved but not copied, and any thread may use it.
///
/// A thread of its own authenticates the callers and drops strays. So neither delays the executor,
/// and only a pending `accept` keeps an `io_context` running.
class acceptor {
 public:
  using executor_type = asio::any_io_executor;

  /// How many callers may wait for an `accept`. Further ones are told to call again, and do.
  static constexpr std::size_t max_waiting = 128;

  /// An empty one, as after a move. `accept` then throws `exception` (`invalid_argument`).
  acceptor() noexcept = default;

  /// Listens at `settings.host` and `settings.port`; port 0 picks a free one. It listens on every
  /// interface if the host is empty, or is a name that other hosts may resolve differently. Looking
  /// a name up blocks. Callers must have the same `secret` and `security`. With no secret, only
  /// processes of this user on this host get in.
  ///
  /// Throws `exception`: `invalid_argument` for a bad setting or a port that is taken, and
  /// `limit_exceeded` or `backend_failure` if the system refuses something.
  acceptor(const executor_type& executor, const config& settings);

  acceptor(acceptor&&) noexcept = default;
  acceptor& operator=(acceptor&& other) noexcept;
  ~acceptor() { close(); }

  /// The port at which it listens, or did; 0 if it is empty.
  std::uint16_t port() const noexcept;

  executor_type get_executor() const noexcept;

  /// Takes a request, or waits for one. It has no default timeout. With a timeout of 0 it only
  /// takes one that is waiting already. A caller waits for 2 s at a time, and tries its other
  /// acceptors, if any, in between.
  ///
  /// - **Completion** is `void(error, join_request)`.
  /// - **Errors**: `timed_out`, and `closed` once the acceptor is. A caller's failure is no error.
  /// - **Cancellation** of type `terminal` or `partial` gives `cancelled`, and loses no request.
  template <asio::completion_token_for<detail::accept_signature> Token = asio::deferred_t>
  auto accept(const options& opts = {}, Token&& token = {}) const {
    return asio::async_initiate<Token, detail::accept_signature>(detail::initiate_accept(state_),
                                                                 token, opts);
  }
  template <asio::completion_token_for<detail::accept_signature> Token>
  auto accept(Token&& token) const {
    return accept(options(), std::forward<Token>(token));
  }

  /// Frees the port before it returns. The callers that were waiting try again, here or elsewhere.
  /// Requests that `accept` has given are not affected. The destructor calls it.
  void close() const noexcept;

 private:
  std::shared_ptr<detail::acceptor_state> state_;
};

/// `communicator::join` for a process on its own, which becomes the last rank of the new world,
/// with `executor` and all of `settings` but its rank and size.
template <detail::completion_token<communicator> Token = asio::deferred_t>
auto join(const asio::any_io_executor& executor, config settings, std::string_view note = {},
          const options& opts = {}, Token&& token = {}) {
  std::shared_ptr<detail::comm_handle> alone = detail::lone_process(executor, settings);
  return detail::initiate_join(std::move(alone),
                               detail::join_args_of(std::move(settings), note, opts),
                               std::forward<Token>(token));
}
template <detail::completion_token<communicator> Token>
auto join(const asio::any_io_executor& executor, config settings, std::string_view note,
          Token&& token) {
  return convene::join(executor, std::move(settings), note, options(), std::forward<Token>(token));
}

}  // namespace convene
