#include "comm/call_registry.hpp"

#include <algorithm>
#include <functional>

#include "comm/engine.hpp"

namespace convene::comm {

operation_record describe(const comm_state& comm, std::string_view name) {
  operation_record record;
  record.name = name;
  record.communicator = comm.id;
  if (comm.parent) record.lane = comm.number;
  record.rank = comm.ranks->rank();
  record.world_rank = comm.ranks->peer_of(record.rank);
  record.size = comm.ranks->size();
  return record;
}

operation_record describe(const comm_state& comm, const detail::comm_call& call) {
  const detail::op_args& args = call.args;
  operation_record record = describe(comm, to_string(args.kind));
  if (has_trait(args.kind, detail::op_trait::rooted | detail::op_trait::paired) && args.peer >= 0)
    record.peer = args.peer;
  record.tag = args.opts.tag;
  record.bytes = call.bytes();
  return record;
}

template <class Add>
void call_registry::outcome_counts::count_end(const error& outcome, Add add) noexcept {
  if (!outcome) return add(succeeded);
  add(failed);
  if (outcome == errc::cancelled) add(cancelled);
  if (outcome == errc::timed_out) add(timed_out);
}

void call_registry::conclude(detail::comm_call& call) noexcept {
  (call.older != nullptr ? call.older->newer : oldest_) = call.newer;
  (call.newer != nullptr ? call.newer->older : newest_) = call.older;
  if (!call.args.internal) own_.count_end(call.result, [](core::counter& c) { c.add(); });
  engine_.complete(call);
}

void call_registry::fail_all(const error& cause) noexcept {
  while (oldest_ != nullptr) {
    detail::comm_call& call = *oldest_;
    if (call.args.kind == detail::op_kind::failed) {
      result_of<error>(call) = cause;
    } else {
      call.result = core::within(to_string(call.args.kind), cause);
    }
    conclude(call);
  }
}

void call_registry::add_loop(std::weak_ptr<async::progress_loop> loop) {
  const std::lock_guard lock(mutex_);
  // Dead loops are removed only when the vector is full, which keeps the cost amortised constant.
  if (loops_.size() == loops_.capacity()) {
    std::erase_if(loops_, [](const auto& listed) { return listed.expired(); });
    loops_.reserve(2 * loops_.size());
  }
  loops_.push_back(std::move(loop));
}

void call_registry::count_external_end(const error& outcome) noexcept {
  external_.count_end(outcome, std::mem_fn(&core::counter::add_atomically));
}

counters call_registry::totals() const noexcept {
  counters c;
  for (const outcome_counts* counts : {&own_, &external_}) {
    // Read each counter before the one that includes it, so that it is never the greater.
    c.cancelled += counts->cancelled.get();
    c.timed_out += counts->timed_out.get();
    c.failed += counts->failed.get();
    c.succeeded += counts->succeeded.get();
    c.started += counts->started.get();
  }
  const mesh::traffic& traffic = engine_.protocol.peers.totals;
  c.messages_sent = traffic.messages_sent.get();
  c.bytes_sent = traffic.bytes_sent.get();
  c.bytes_received = traffic.bytes_received.get();
  c.control_messages_sent = traffic.control_frames_sent.get();
  for (int peer = 0; peer < engine_.settings.size; ++peer) {
    const std::uint64_t held = engine_.protocol.peers[peer].quota_used.get();
    c.held_entries += held;
    if (held > c.most_held) c.most_held_for = peer;
    c.most_held = std::max(c.most_held, held);
  }
  c.held_limit = engine_.protocol.quotas.limit();
  return c;
}

std::vector<operation_record> call_registry::pending(std::size_t most) {
  std::vector<operation_record> records;
  engine_.list_operations(records, most);
  std::unique_lock lock(mutex_);
  const auto loops = loops_;
  lock.unlock();
  for (const auto& loop : loops) {
    if (const auto alive = loop.lock()) alive->list_operations(records, most);
  }
  std::ranges::sort(records, {}, [](const auto& r) { return std::pair(r.started, r.sequence); });
  records.resize(std::min(most, records.size()));
  const core::time_point now = core::clock::now();
  for (operation_record& record : records) record.elapsed = now - record.started;
  return records;
}

}  // namespace convene::comm
