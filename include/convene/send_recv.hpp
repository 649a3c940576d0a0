#pragma once

#include <convene/batch.hpp>
#include <convene/detail/transfer_calls.hpp>

namespace convene {
namespace detail {

class send_recv_call : public comm_call {
 public:
  std::size_t bytes() const noexcept override {
    std::size_t total = 0;
    for (const batch::entry& each : transfers.entries()) total += each.view().size_bytes();
    return total;
  }

  const batch transfers;

 protected:
  send_recv_call(const batch& given, const options& opts) noexcept
      : comm_call(op_args(op_kind::send_recv, {}, {}, 0, opts)), transfers(given) {}
  ~send_recv_call() = default;
};

void start(comm_handle& target, send_recv_call& call, const asio::cancellation_slot& slot);

}  // namespace detail

/// Runs every rank's batch of sends and receives as one collective, so a rank with nothing to move
/// passes an empty batch. One rank's k-th send to another matches that rank's k-th receive from it,
/// and no `send` or `recv` outside the batches. On GPUs the ranks agree once and launch one NCCL
/// group, so an exchange uses both directions of a link at once.
///
/// - **Completion** is `void(error)`, once all of this rank's transfers have ended.
/// - **Buffers** belong to the operation until then, and the batch itself is copied. A receive's
///   buffer may overlap no other. Host and device tensors may be mixed.
/// - **Errors**: `mismatch`, on every rank and before anything is written, names the first transfer
///   whose ends differ in dtype, size or kind of device, or that has only one end. The communicator
///   goes on. The other errors, and **cancellation**, are those of any collective.
template <detail::completion_token Token = asio::deferred_t>
auto send_recv(const communicator& comm, const batch& transfers, const options& opts = {},
               Token&& token = {}) {
  if (!comm) detail::throw_empty_handle(detail::op_kind::send_recv);
  using initiation = detail::initiation<detail::comm_handle, detail::send_recv_call>;
  return asio::async_initiate<Token, void(error)>(initiation(detail::handle_of(comm)), token,
                                                  transfers, opts);
}
template <detail::completion_token Token>
auto send_recv(const communicator& comm, const batch& transfers, Token&& token) {
  return send_recv(comm, transfers, options(), std::forward<Token>(token));
}

}  // namespace convene
