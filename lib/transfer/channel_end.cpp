#include "transfer/channel_end.hpp"

#include "comm/identity.hpp"

namespace convene::transfer {

std::uint64_t channel_end::digest() const noexcept {
  std::uint64_t hash = 0;
  for (const int reader : readers)
    hash = comm::scramble(hash + 1 + static_cast<std::uint64_t>(reader));
  return hash;
}

void channel_end::open(comm::engine& engine, const comm::comm_state& comm) {
  const int rank = comm.ranks->rank();
  if (comm.closing) {
    failure = comm.has_been_closed();
    return;
  }
  for (const int reader : readers) {
    if (reader == writer || (rank != writer && rank != reader)) continue;
    const service way = writer < reader ? channel_up_service : channel_down_service;
    const int other = rank == writer ? reader : writer;
    const auto s =
        comm::stream::open(engine, comm, other, {comm::stream_mode::simultaneous, id, way});
    remote_ends.push_back({s, other});
    if (rank != writer) continue;
    s.send(core::encoder().put(digest()).put(std::uint64_t{settings.capacity}).bytes(),
           hello_label);
  }
}

void channel_end::close(int rank) {
  if (std::exchange(closed, true)) return;
  failure = error(errc::closed, fmt::format("rank {} has closed channel {}", rank, id), {rank});
  for (auto it = pending.begin(); it != pending.end();)
    (it++)->who.fail(failure, comm::fail_mode::graceful);
  for (remote_end& l : std::exchange(remote_ends, {})) l.stream.close(failure);
  if (rank != writer) local_values.clear();  // Safe under the lock: no user owns these tensors.
  if (!reads.empty()) reads.front().who.wake();
}

void channel_end::close_if_unused(comm::engine& engine, int rank) {
  if (!dropped || operations > 0) return;
  close(rank);
  if (local_values.empty()) return;
  // The unread tensors are the user's, so they must be destroyed outside the lock.
  auto unread = std::make_unique<comm::disposal>();
  unread->things.push_back(
      std::make_shared<decltype(local_values)>(std::exchange(local_values, {})));
  comm::disposal::post(engine, std::move(unread));
}

void channel_end::fail(const error& cause) {
  if (failure) return;
  failure = cause;
  for (const remote_end& l : remote_ends) l.stream.send(core::encoded(cause), error_label);
  if (!reads.empty()) reads.front().who.wake();
}

channel_op::channel_op(composed_op& op, channel_end& end, core::list<waiter, waiter>& queue)
    : end_(end), queue_(queue), listed_(op), queued_(op) {
  ++end.operations;
  // On the writer's rank `close` stops only the writes: reads still get the values written before.
  if (&queue == &end.writes || op.rank != end.writer) end.pending.push_back(listed_);
  queue.push_back(queued_);
}

channel_op::~channel_op() {
  leave_queue();
  composed_op& op = listed_.who;
  core::unlink<waiter>(listed_);
  if (--end_.operations > 0 || !end_.dropped) return;
  // Closing may throw, so it runs in an entry of its own and not in this destructor.
  op.engine.enter_unless_failed([end = end_.shared_from_this(), engine = &op.engine,
                                 rank = op.rank] { end->close_if_unused(*engine, rank); });
}

void channel_op::watch_streams() const noexcept {
  for (const channel_end::remote_end& l : end_.remote_ends) l.stream.user() = &queued_.who;
}

void channel_op::leave_queue() noexcept {
  if (!core::is_linked<waiter>(queued_)) return;
  const bool was_first = is_first();
  core::unlink<waiter>(queued_);
  if (!was_first) return;
  for (const channel_end::remote_end& l : end_.remote_ends) {
    if (l.stream.user() == &queued_.who) l.stream.user() = nullptr;
  }
  if (!queue_.empty()) queue_.front().who.wake();
}

}  // namespace convene::transfer
