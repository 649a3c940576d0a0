#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include <convene/detail/initiation.hpp>
#include <convene/detail/op_args.hpp>

namespace convene::detail {

/// What the handles of one communicator share.
class comm_handle;

/// One call's arguments, and the handler that waits for it.
class comm_call : public completion {
 public:
  /// The size that its `operation_record` reports.
  virtual std::size_t bytes() const noexcept { return std::max(args.in.bytes(), args.out.bytes()); }

  op_args args;

  // For the list in which the compiled code keeps it until it ends.
  comm_call* older = nullptr;
  comm_call* newer = nullptr;

 protected:
  explicit comm_call(op_args&& arguments) noexcept : args(std::move(arguments)) {}
  ~comm_call() = default;
};

const asio::any_io_executor& executor_of(const comm_handle& comm) noexcept;
void run_out_of_memory(comm_handle& comm) noexcept;

/// Takes ownership of `op`. Any thread may call it.
void start(comm_handle& comm, comm_call& op, const asio::cancellation_slot& slot);

}  // namespace convene::detail
