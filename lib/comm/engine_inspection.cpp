// The engine's account of itself.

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
  c.messages_sent = node_.totals().messages_sent.get();
  c.bytes_sent = node_.totals().bytes_sent.get();
  c.bytes_received = node_.totals().bytes_received.get();
  return c;
}

std::vector<operation_record> engine::pending_operations(std::size_t most) {
  const auto start_of = [](const job* j) {
    return j->user.observed != nullptr ? j->user.observed->operation.started : j->began;
  };
  std::vector<operation_record> records;
  submit_and_wait([&] {
    if (failure_) return;
    settle_short_step();
    schedule_all(core::clock::now());
    std::vector<job*> oldest;
    for (job& j : jobs_) {
      if (j.is_users()) oldest.push_back(&j);
    }
    keep_least(oldest, most, [&](const job* j) { return std::tuple(start_of(j), j->place); });
    for (job* j : oldest) {
      operation_record& record = records.emplace_back(
          j->user.observed != nullptr ? j->user.observed->operation : describe(j->owner, j->user));
      record.sequence = j->place;
      record.started = start_of(j);
      record.waiting_for = late_ranks(*j);
    }
  });
  for (const std::shared_ptr<operation_source>& g : sources_.present())
    g->list_pending(records, most);
  keep_least(records, most,
             [](const operation_record& r) { return std::tuple(r.started, r.sequence); });
  const core::time_point now = core::clock::now();
  for (operation_record& record : records) record.elapsed = now - record.started;
  return records;
}

std::vector<operation_record> engine::recent_operations() const {
  return settings_.monitor ? settings_.monitor->recent() : std::vector<operation_record>();
}

void engine::start_elsewhere(detail::completion& call, operation_record described) noexcept {
  try {
    if (settings_.monitor) settings_.monitor->start(call, std::move(described));
  } catch (const std::bad_alloc&) {
    run_out_of_memory();
  }
  submit([this] { outcomes_.started.add(); });
}

void engine::end_elsewhere(detail::completion& call) {
  if (stopped()) return destroy_elsewhere(call);
  submit([this, &call] {
    if (stopped()) return destroy_elsewhere(call);
    outcomes_.count_end(call.result);
    complete(call);
  });
}

void engine::destroy_elsewhere(detail::completion& call) {
  submit([this] { outcomes_.failed.add(); });
  call.destroy();
}

}  // namespace convene::comm
