#pragma once

#include <utility>

#include "comm/comm_handle.hpp"

namespace convene::comm {

/// Initiates a plain operation for the library's own sake, from outside the engine's lock. It has
/// no timeout, its data goes through the mesh, and counters and observers do not see it.
template <class... Result, class Token>
auto initiate_internal(const communicator& on, detail::op_args args, Token&& token) {
  args.internal = true;
  args.opts.timeout = forever;
  return asio::async_initiate<Token, void(error, Result...)>(
      detail::initiation<detail::comm_handle, detail::comm_call, Result...>(detail::handle_of(on)),
      token, std::move(args));
}

}  // namespace convene::comm
