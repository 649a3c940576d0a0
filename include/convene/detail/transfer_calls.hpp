#pragma once

// The calls that bundles, channels, the object store and the allocating collectives pass to the
// compiled library.

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <asio/async_result.hpp>

#include <convene/communicator.hpp>
#include <convene/detail/comm_call.hpp>
#include <convene/intake.hpp>

namespace convene::detail {

class open_offer;      // What the handles of an offer share.
class channel_handle;  // What the handles of a channel share.
class store_handle;    // What the handles of an object store share.

/// The arguments of any operation of the transfer layer. Each kind uses only some.
struct transfer_args {
  transfer_args(op_kind what, int root_or_peer, const options& settings, bundle given = {},
                intake taken = intake::allocated()) noexcept
      : kind(what),
        peer(root_or_peer),
        opts(settings),
        value(std::move(given)),
        terms(std::move(taken)) {}

  op_kind kind;
  int peer;
  options opts;
  bundle value;                            ///< What a sender sends.
  intake terms;                            ///< What a receiver takes, and where it puts it.
  std::vector<const_strided_view> inputs;  ///< The inputs of an allocating collective.
  bool lacks_inputs = false;  ///< Copying `inputs` ran out of memory, so the call fails.
  std::uint64_t store = 0;    ///< `store` and `object` are from an `object_ref`.
  std::uint64_t object = 0;
};

class transfer_call : public comm_call {
 public:
  std::size_t bytes() const noexcept override {
    std::size_t total = given.value.size_bytes();
    for (const const_strided_view& input : given.inputs) total += input.size_bytes();
    return total;
  }

  transfer_args given;

 protected:
  explicit transfer_call(transfer_args&& arguments) noexcept
      : comm_call(op_args(arguments.kind, {}, {}, arguments.peer, arguments.opts)),
        given(std::move(arguments)) {}
  ~transfer_call() = default;
};

const asio::any_io_executor& executor_of(const open_offer& target) noexcept;
const asio::any_io_executor& executor_of(const channel_handle& target) noexcept;
const asio::any_io_executor& executor_of(const store_handle& target) noexcept;

void run_out_of_memory(open_offer& target) noexcept;
void run_out_of_memory(channel_handle& target) noexcept;
void run_out_of_memory(store_handle& target) noexcept;

// Each takes ownership of `call`. Any thread may call them.
void start(comm_handle& target, transfer_call& call, const asio::cancellation_slot& slot);
void start(open_offer& target, transfer_call& call, const asio::cancellation_slot& slot);
void start(channel_handle& target, transfer_call& call, const asio::cancellation_slot& slot);
void start(store_handle& target, transfer_call& call, const asio::cancellation_slot& slot);

[[noreturn]] void throw_empty_handle(op_kind operation);

template <class... Result, class Target, class Token>
auto initiate_transfer(const std::shared_ptr<Target>& target, transfer_args&& args, Token&& token) {
  if (!target) throw_empty_handle(args.kind);
  return asio::async_initiate<Token, void(error, Result...)>(
      initiation<Target, transfer_call, Result...>(target), token, std::move(args));
}

}  // namespace convene::detail
