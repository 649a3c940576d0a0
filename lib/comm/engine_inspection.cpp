// The engine's counters, and its records of pending and recent operations.

#include <tuple>

#include "comm/engine.hpp"

namespace convene::comm {

counters engine::totals() const noexcept {
  // Each part is read before its whole, so that it is never the greater.
  counters c;
  c.cancelled = outcomes_.cancelled.get();
  c.timed_out = outcomes_.timed_out.get();
  c.failed = outcomes_.failed.get();
  c.succeeded = outcomes_.succeeded.get();
  c.started = outcomes_.started.get();
  c.messages_sent = protocol_.totals().messages_sent.get();
  c.bytes_sent = protocol_.totals().bytes_sent.get();
  c.bytes_received = protocol_.totals().bytes_received.get();
  return c;
}

std::vector<operation_record> engine::pending_operations(std::size_t most) {
  const auto start_of = [](const op_state* state) {
    return state->user.observed != nullptr ? state->user.observed->operation.started : state->began;
  };
  std::vector<operation_record> records;
  submit_and_wait([&] {
    if (failure_) return;
    leave_fast_path();
    set_deadlines(core::clock::now());
    std::vector<op_state*> oldest;
    for (op_state& state : deadlines_) {
      if (state.is_users()) oldest.push_back(&state);
    }
    keep_least(oldest, most, [&](const op_state* state) {
      return std::tuple(start_of(state), state->collective_number);
    });
    for (op_state* state : oldest) {
      operation_record& record = records.emplace_back(state->user.observed != nullptr
                                                          ? state->user.observed->operation
                                                          : describe(state->comm, state->user));
      record.sequence = state->collective_number;
      record.started = start_of(state);
      record.waiting_for = late_ranks(*state);
    }
  });
  for (const std::shared_ptr<operation_source>& source : sources_.present())
    source->list_pending(records, most);
  keep_least(records, most,
             [](const operation_record& r) { return std::tuple(r.started, r.sequence); });
  const core::time_point now = core::clock::now();
  for (operation_record& record : records) record.elapsed = now - record.started;
  return records;
}

std::vector<operation_record> engine::recent_operations() const {
  return settings_.reporter ? settings_.reporter->recent() : std::vector<operation_record>();
}

void engine::register_source_op(detail::completion& call, operation_record described) noexcept {
  try {
    if (settings_.reporter) settings_.reporter->start(call, std::move(described));
  } catch (const std::bad_alloc&) {
    run_out_of_memory();
  }
  submit([this] { outcomes_.started.add(); });
}

void engine::complete_source_op(detail::completion& call) {
  if (stopped()) return destroy_source_op(call);
  submit([this, &call] {
    if (stopped()) return destroy_source_op(call);
    outcomes_.count_end(call.result);
    complete(call);
  });
}

void engine::destroy_source_op(detail::completion& call) {
  submit([this] { outcomes_.failed.add(); });
  call.destroy();
}

}  // namespace convene::comm
