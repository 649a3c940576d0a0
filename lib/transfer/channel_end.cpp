#include "transfer/channel_end.hpp"

#include "comm/identity.hpp"

namespace convene::transfer {

std::uint64_t channel_end::digest() const noexcept {
  std::uint64_t hash = 0;
  for (const int reader : readers)
    hash = comm::scramble(hash + 1 + static_cast<std::uint64_t>(reader));
  return hash;
}

void channel_end::open(mesh::node& node, const comm::session& group) {
  const int rank = group.ranks->rank();
  if (group.closing) {
    over = group.has_been_closed();
    return;
  }
  for (const int reader : readers) {
    if (reader == writer || (rank != writer && rank != reader)) continue;
    const auto kind =
        writer < reader ? mesh::topic_kind::channel_up : mesh::topic_kind::channel_down;
    const int other = rank == writer ? reader : writer;
    mesh::line& w = node.dial(*group.lane, other, {kind, id});
    links.push_back({&w, other});
    if (rank == writer)
      node.tell(w, core::encoder().put(digest()).put(std::uint64_t{settings.capacity}).bytes(),
                hello_note);
  }
}

void channel_end::close(mesh::node& node, int rank) {
  if (std::exchange(closed, true)) return;
  over = error(errc::closed, fmt::format("rank {} has closed channel {}", rank, id), {rank});
  for (auto it = pending.begin(); it != pending.end();) (it++)->who.call_off(over);
  for (const link& l : std::exchange(links, {})) node.hang_up(*l.line, over);
  if (rank != writer) at_hand.clear();  // Its memory is the library's.
  if (!reads.empty()) reads.front().who.wake();
}

void channel_end::tidy(comm::engine& host, mesh::node& node, int rank) {
  if (!dropped || visits > 0) return;
  close(node, rank);
  if (at_hand.empty()) return;
  auto unread = std::make_unique<comm::disposal>();
  unread->things.push_back(std::make_shared<decltype(at_hand)>(std::exchange(at_hand, {})));
  host.dispose(std::move(unread));
}

void channel_end::give_up(mesh::node& node, const error& cause) {
  over = cause;
  for (const link& l : links) node.tell(*l.line, mesh::encoded(cause), over_note);
  if (!reads.empty()) reads.front().who.wake();
}

channel_visit::channel_visit(errand& e, channel_end& end, core::list<waiter, waiter>& queue)
    : end_(end), queue_(queue), listed_(e), queued_(e) {
  ++end.visits;
  // On the writer's rank it is the writer that closes, and reads go on to the end.
  if (&queue == &end.writes || e.rank != end.writer) end.pending.push_back(listed_);
  queue.push_back(queued_);
}

channel_visit::~channel_visit() {
  pass();
  errand& e = listed_.who;
  core::unlink<waiter>(listed_);
  if (--end_.visits > 0 || !end_.dropped) return;
  // Later, since it may throw.
  e.host.attend([end = end_.shared_from_this(), host = &e.host, rank = e.rank](mesh::node& node) {
    end->tidy(*host, node, rank);
  });
}

void channel_visit::watch_lines() const noexcept {
  for (const channel_end::link& l : end_.links) l.line->user = &queued_.who.as_user();
}

void channel_visit::pass() noexcept {
  if (!core::is_linked<waiter>(queued_)) return;
  const bool was_first = is_first();
  core::unlink<waiter>(queued_);
  if (!was_first) return;
  for (const channel_end::link& l : end_.links) {
    if (l.line->user == &queued_.who.as_user()) l.line->user = nullptr;
  }
  if (!queue_.empty()) queue_.front().who.wake();
}

}  // namespace convene::transfer
