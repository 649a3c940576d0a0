#include "comm/op_stream.hpp"

namespace convene::comm {
namespace {

// No stream has the address 0, so an accept on this topic can only end by failing.
stream_topic unused_topic() noexcept { return {stream_mode::substream, 0}; }

constexpr std::size_t max_backlog = 1024;

}  // namespace

void op_stream::adopt(stream s) noexcept {
  stream_ = s;
  s.user() = acceptor_.user;
  if (s.ended()) engine_.protocol.operations.make_runnable(*s.user());
}

stream op_stream::release() noexcept {
  stream_.user() = nullptr;
  return std::exchange(stream_, {});
}

void op_stream::accept(std::optional<int> from, const stream_topic& topic, bool outlasts_peers) {
  cancel_accept();
  acceptor_.outlasts_peers = outlasts_peers;
  engine_.protocol.streams.accept(acceptor_, *comm_.ctx, from.value_or(mesh::any_peer), topic);
  if (acceptor_.failure) throw exception(acceptor_.failure);
  adopt_accepted();
}

void op_stream::watch_context() { accept(std::nullopt, unused_topic(), true); }

bool op_stream::has_backlog(int rank) const noexcept {
  return comm_.backlog_waiters > 0 ||
         engine_.protocol.peers[comm_.ranks->peer_of(rank)].out.controls_held() > max_backlog;
}

void op_stream::watch_backlog(int rank, flush_watch& watch) {
  accept(rank, unused_topic());
  watch.user = acceptor_.user;
  engine_.protocol.inlines.watch_link(comm_.ranks->peer_of(rank), watch);
}

error op_stream::update() {
  adopt_accepted();
  if (acceptor_.failure) return acceptor_.failure;
  // A server that accepts from any rank only passes its streams on, so their errors do not fail it.
  if (!stream_ || stream_.finished() || acceptor_.outlasts_peers || tolerates_end) return {};
  return stream_.ended();
}

void op_stream::close(const error& cause) {
  cancel_accept();
  if (stream_) release().close(cause);
}

std::optional<int> op_stream::other_end() const noexcept {
  if (stream_) return peer();
  if (!core::is_linked<mesh::in_queue>(acceptor_) || acceptor_.peer == mesh::any_peer) return {};
  return comm_.ranks->rank_of(acceptor_.peer);
}

void op_stream::adopt_accepted() noexcept {
  if (acceptor_.accepted != nullptr)
    adopt({engine_.protocol, std::exchange(acceptor_.accepted, nullptr)});
}

void op_stream::cancel_accept() noexcept {
  adopt_accepted();
  if (core::is_linked<mesh::in_queue>(acceptor_))
    mesh::stream_mux::cancel_accept(acceptor_, *comm_.ctx);
}

}  // namespace convene::comm
