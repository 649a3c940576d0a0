// `send_keyed` and `recv_keyed`. The sender opens a stream whose topic is the key, and the receiver
// that accepts it answers with an empty message. Only then are they matched, and the offer follows.
// A sender that gives up earlier closes the stream with no error, and the receiver accepts another.
// So it does if the sender is lost by then.

#include <convene/keyed.hpp>

#include "comm/comm_handle.hpp"
#include "transfer/offer_protocol.hpp"

namespace convene::transfer {
namespace {

using detail::keyed_call;

static_assert(max_key_bytes <= comm::stream_topic::max_name_bytes);

comm::stream_topic topic_of(const composed_op& op, const keyed_call& call) {
  if (call.key.view().size() > max_key_bytes)
    fail(op, errc::limit_exceeded, "the key is longer than {} bytes", max_key_bytes);
  return {comm::stream_mode::revocable, 0, keyed_service, std::string(call.key.view())};
}

/// Otherwise each send that is given up would leave its frames queued for a rank that is not
/// reading.
task wait_for_backlog(composed_op& op, int peer) {
  if (!op.stream.has_backlog(peer)) co_return;
  comm::flush_watch watch;
  const comm::backlog_place place(op.comm);
  op.stream.watch_backlog(peer, watch);
  do {
    co_await op.event();
  } while (!watch.flushed);
  op.stream.close({});
}

task run_send_keyed(composed_op& op, const keyed_call& call, readiness ready) {
  const comm::stream_topic topic = topic_of(op, call);
  require_rank(op, call.given.peer, "peer");
  ready.require(op);
  co_await wait_for_backlog(op, call.given.peer);
  op.error_for_peers = [](const error& /*cause*/) { return error(); };
  op.stream.open(call.given.peer, topic);
  co_await await_inline(op);
  op.stream->pop_message();
  op.error_for_peers = nullptr;
  const send_source src{call.given.value, ready};
  co_await offer_and_send(op, src);
}

task run_recv_keyed(composed_op& op, keyed_call& call, readiness targets) {
  const comm::stream_topic topic = topic_of(op, call);
  const int peer = call.given.peer;
  if (peer != any_rank) require_rank(op, peer, "peer");
  targets.require(op);
  op.stream.tolerates_end = true;
  do {
    op.stream.close({});
    op.stream.accept(peer == any_rank ? std::nullopt : std::optional(peer), topic);
    while (!op.stream) co_await op.event();
    op.stream->send({});
    while (!op.stream->has_message() && !op.stream->ended()) co_await op.event();
  } while (op.stream->ended() && !op.stream->was_closed_early());
  op.stream.tolerates_end = false;
  auto& offered = op.keep<manifest>();
  co_await receive_offer(op, call.given.terms, offered);
  co_await accept_and_receive(op, offered, call.given.terms, targets, result_of<bundle>(call));
}

}  // namespace
}  // namespace convene::transfer

void convene::detail::start(comm_handle& target, keyed_call& call,
                            const asio::cancellation_slot& slot) {
  const transfer_args& given = call.given;
  comm::engine& engine = *target.engine;
  const bool sends = given.kind == op_kind::send_keyed;
  const transfer::readiness ready =
      sends ? transfer::prepare_tensors(engine, given.value, given.opts)
            : transfer::prepare_tensors(engine, given.terms, given.opts);
  comm::start_composed(engine, *target.state, call, slot,
                       [&call, sends, ready](comm::composed_op& op) {
                         return sends ? transfer::run_send_keyed(op, call, ready)
                                      : transfer::run_recv_keyed(op, call, ready);
                       });
}
