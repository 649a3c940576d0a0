#pragma once

#include <utility>

#include <convene/detail/transfer_calls.hpp>

namespace convene {

/// As `comm.recv(data, any_rank)`, and tells whose message it was. **Completion** is
/// `void(error, int)`, with the sender's rank, which means nothing after an error.
template <detail::completion_token<int> Token = asio::deferred_t>
auto recv_any(const communicator& comm, const strided_view& data, const options& opts = {},
              Token&& token = {}) {
  if (!comm) detail::throw_empty_handle(detail::op_kind::recv);
  return asio::async_initiate<Token, void(error, int)>(
      detail::initiation<detail::comm_handle, detail::comm_call, int>(detail::handle_of(comm)),
      token, detail::op_args(detail::op_kind::recv, {}, data, any_rank, opts).with_flag(true));
}

template <detail::completion_token<int> Token>
auto recv_any(const communicator& comm, const strided_view& data, Token&& token) {
  return recv_any(comm, data, options(), std::forward<Token>(token));
}

}  // namespace convene
