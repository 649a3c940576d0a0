#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include <convene/detail/initiation.hpp>
#include <convene/detail/op_args.hpp>

namespace convene {
class communicator;
}

namespace convene::detail {

/// The state that the copies of one `communicator` share.
class comm_handle;

/// The arguments and the handler of one call on a communicator.
class comm_call : public completion {
 public:
  /// The size that its `operation_record` reports.
  virtual std::size_t bytes() const noexcept { return std::max(args.in.bytes(), args.out.bytes()); }

  op_args args;

  // Links in the engine's list of unfinished calls, `comm::call_registry`.
  comm_call* older = nullptr;
  comm_call* newer = nullptr;

 protected:
  explicit comm_call(op_args&& arguments) noexcept : args(std::move(arguments)) {}
  ~comm_call() = default;
};

/// Null for an empty handle.
const std::shared_ptr<comm_handle>& handle_of(const communicator& handle) noexcept;

const asio::any_io_executor& executor_of(const comm_handle& comm) noexcept;
void run_out_of_memory(comm_handle& comm) noexcept;

/// Takes ownership of `op`. Any thread may call it.
void start(comm_handle& comm, comm_call& op, const asio::cancellation_slot& slot);

}  // namespace convene::detail
