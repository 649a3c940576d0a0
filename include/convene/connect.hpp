#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <utility>
#include <vector>

#include <asio/any_completion_handler.hpp>
#include <asio/any_io_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/deferred.hpp>

#include <convene/communicator.hpp>
#include <convene/config.hpp>

namespace convene {
namespace detail {

using connect_signature = void(error, communicator);

class initiate_connect {
 public:
  using executor_type = asio::any_io_executor;

  explicit initiate_connect(executor_type executor) noexcept : executor_(std::move(executor)) {}

  executor_type get_executor() const noexcept { return executor_; }

  void operator()(asio::any_completion_handler<connect_signature> handler, config settings,
                  options opts) const;

 private:
  executor_type executor_;
};

}  // namespace detail

/// Joins the group that `settings` describes. Ranks may start in any order. The communicator's
/// operations make progress on `executor`, which any number of threads may run.
///
/// - **Completion** is `void(error, communicator)`, once every rank is linked to every other,
///   and if all have a `cuda_device`, NCCL has initialised.
/// - **Errors**: `invalid_argument` or `unsupported` for a bad setting, and on every rank if one
///   lacks its GPU, the driver or a library; `timed_out`, naming the ranks that never came, after
///   `opts.timeout` or else `config::connect_timeout`; `unauthorized` if the group has another
///   secret, has none and is another user's or host's, or is a later attempt; `mismatch` if two
///   ranks have one number, or differ in size, algorithm, security, quorum, backend or protocol
///   version; `peer_lost` if one dies meanwhile; `limit_exceeded` past a limit; that or
///   `backend_failure` if the system, NCCL or the backend refuses something.
/// - **Cancellation** of type `terminal` or `partial` gives `cancelled`. Ranks that had reached
///   this one fail too.
template <asio::completion_token_for<detail::connect_signature> Token = asio::deferred_t>
auto connect(asio::any_io_executor executor, config settings, const options& opts = {},
             Token&& token = {}) {
  return asio::async_initiate<Token, detail::connect_signature>(
      detail::initiate_connect(std::move(executor)), token, std::move(settings), opts);
}
template <asio::completion_token_for<detail::connect_signature> Token>
auto connect(asio::any_io_executor executor, config settings, Token&& token) {
  return convene::connect(std::move(executor), std::move(settings), options(),
                          std::forward<Token>(token));
}

/// Makes a group whose `size` ranks are all in this process, and returns them in rank order. It
/// uses no sockets, so the settings for the bootstrap and the links are ignored. Throws `exception`
/// for a bad size or setting, or if the backend cannot open the group. NCCL initialises afterwards,
/// and device operations and `barrier` wait for that.
std::vector<communicator> local_world(const asio::any_io_executor& executor, int size,
                                      const config& settings = {});

}  // namespace convene
