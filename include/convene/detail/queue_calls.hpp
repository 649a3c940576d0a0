#pragma once

// The calls that a `device_queue` and its turns pass to the compiled library.

#include <utility>
#include <vector>

#include <convene/detail/transfer_calls.hpp>
#include <convene/queue_options.hpp>

namespace convene::detail {

class queue_state;  // What the handles of a queue and its turns share.
class turn_state;   // What a `turn` and its operations share.

/// A `queue_options` that owns its peers.
struct queue_args {
  explicit queue_args(const queue_options& opts)
      : max_bytes(opts.max_bytes),
        peers(opts.peers.begin(), opts.peers.end()),
        timeout(opts.timeout) {}

  std::size_t max_bytes;
  std::vector<int> peers;
  std::optional<saturating_duration> timeout;
};

class open_queue_call : public comm_call {
 public:
  const queue_args given;

 protected:
  explicit open_queue_call(queue_args&& arguments) noexcept
      : comm_call(op_args(op_kind::open_queue, {}, {}, 0, {.timeout = arguments.timeout})),
        given(std::move(arguments)) {}
  ~open_queue_call() = default;
};

class take_turn_call : public comm_call {
 public:
  const turn_options given;

 protected:
  explicit take_turn_call(const turn_options& opts) noexcept
      : comm_call(op_args(op_kind::take_turn, {}, {}, 0, {})), given(opts) {}
  ~take_turn_call() = default;
};

const asio::any_io_executor& executor_of(const queue_state& target) noexcept;
const asio::any_io_executor& executor_of(const turn_state& target) noexcept;

void run_out_of_memory(queue_state& target) noexcept;
void run_out_of_memory(turn_state& target) noexcept;

// Each takes ownership of `call`. Any thread may call them.
void start(comm_handle& target, open_queue_call& call, const asio::cancellation_slot& slot);
void start(queue_state& target, take_turn_call& call, const asio::cancellation_slot& slot);
void start(turn_state& target, comm_call& call, const asio::cancellation_slot& slot);

[[noreturn]] void throw_empty_turn(std::string_view operation);

}  // namespace convene::detail
