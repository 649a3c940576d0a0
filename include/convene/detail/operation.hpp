#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include <convene/detail/initiation.hpp>
#include <convene/detail/request.hpp>

namespace convene::detail {

/// What the handles of one communicator share.
class membership;

/// A request and the handler that waits for it.
class operation : public completion {
 public:
  /// For its record.
  virtual std::size_t bytes() const noexcept { return std::max(args.in.bytes(), args.out.bytes()); }

  request args;

  // For the list in which the compiled code keeps it until it ends.
  operation* older = nullptr;
  operation* newer = nullptr;

 protected:
  explicit operation(request&& arguments) noexcept : args(std::move(arguments)) {}
  ~operation() = default;
};

const asio::any_io_executor& executor_of(const membership& group) noexcept;
void run_out_of_memory(membership& group) noexcept;

/// Takes ownership of `op`. Any thread may call it.
void start(membership& group, operation& op, const asio::cancellation_slot& slot);

}  // namespace convene::detail
