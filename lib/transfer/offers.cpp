// `send_bundle`, `recv_bundle`, `recv_offer` and `offer`, and the dispatch of a communicator's
// `transfer_call`s.

#include <convene/transfer.hpp>

#include "comm/comm_handle.hpp"
#include "transfer/access.hpp"
#include "transfer/collectives.hpp"
#include "transfer/offer_protocol.hpp"

namespace convene::detail {

/// What the copies of an `offer` share: a stream whose manifest has been received. It is not a
/// handle to the communicator, and so does not keep that open.
class open_offer {
 public:
  /// Guarded by the engine's lock. It is shared, since a `decline` may run after the destructor.
  struct answer {
    std::shared_ptr<comm::comm_state> comm;
    comm::stream stream;  ///< Empty once the offer has been accepted or declined.
    manifest offered;
  };

  open_offer(comm::composed_op& op, const manifest& offered)
      : engine(op.engine.share()),
        state(std::make_shared<answer>(answer{op.comm.self, {}, offered})) {}
  open_offer(const open_offer&) = delete;
  open_offer& operator=(const open_offer&) = delete;
  ~open_offer() { decline({}); }

  /// Makes the user's `offer`, which takes over the stream of `op`.
  static offer make_handle(comm::composed_op& op, const manifest& offered) {
    offer handle;
    handle.state_ = std::make_shared<open_offer>(op, offered);
    handle.manifest_ = offered;
    handle.sender_ = op.stream.peer();
    handle.state_->state->stream = op.stream.release();
    return handle;
  }

  void decline(std::string reason) const {
    engine->enter_unless_failed([s = state, why = std::move(reason)] {
      if (!s->stream) return;
      const int rank = s->comm->ranks->rank();
      const std::string message =
          fmt::format("declined by rank {}{}{}", rank, why.empty() ? "" : ": ", why);
      s->stream.close(error(errc::cancelled, message, {rank}));
    });
  }

  const std::shared_ptr<comm::engine> engine;
  const std::shared_ptr<answer> state;
};

}  // namespace convene::detail

namespace convene::transfer {
namespace {

using detail::transfer_call;

comm::stream_topic bundle_topic(const composed_op& op) noexcept {
  return {comm::stream_mode::queued, op.opts.tag, bundle_service};
}

task run_send(composed_op& op, const detail::transfer_args& given, readiness ready) {
  require_rank(op, given.peer, "peer");
  ready.require(op);
  op.stream.open(given.peer, bundle_topic(op));
  const send_source src{given.value, ready};
  co_await offer_and_send(op, src);
}

task run_receive(composed_op& op, transfer_call& call, readiness targets) {
  require_kind<op_kind::recv_bundle, op_kind::recv_offer>(call.given.kind);
  const int peer = call.given.peer;
  if (peer != any_rank) require_rank(op, peer, "peer");
  targets.require(op);
  op.stream.accept(peer == any_rank ? std::nullopt : std::optional(peer), bundle_topic(op));
  while (!op.stream) co_await op.event();
  auto& offered = op.keep<manifest>();
  co_await receive_offer(op, call.given.terms, offered);
  if (call.given.kind == op_kind::recv_offer) {
    result_of<offer>(call) = detail::open_offer::make_handle(op, offered);
  } else {
    co_await accept_and_receive(op, offered, call.given.terms, targets, result_of<bundle>(call));
  }
}

task run_accept(composed_op& op, transfer_call& call,
                std::shared_ptr<detail::open_offer::answer> state, readiness targets) {
  if (!state->stream) fail(op, errc::invalid_argument, "the offer has been answered already");
  op.stream.adopt(std::exchange(state->stream, {}));
  targets.require(op);
  co_await accept_and_receive(op, op.keep<manifest>(state->offered), call.given.terms, targets,
                              result_of<bundle>(call));
}

}  // namespace
}  // namespace convene::transfer

namespace convene {

void offer::decline(std::string reason) const {
  if (state_) state_->decline(std::move(reason));
}

void detail::throw_empty_handle(op_kind operation) {
  core::raise(errc::invalid_argument, "{}: the handle is empty", to_string(operation));
}

const asio::any_io_executor& detail::executor_of(const open_offer& target) noexcept {
  return target.engine->executor();
}

void detail::run_out_of_memory(open_offer& target) noexcept { target.engine->run_out_of_memory(); }

void detail::start(comm_handle& target, transfer_call& call, const asio::cancellation_slot& slot) {
  const transfer_args& given = call.given;
  if (given.kind == op_kind::broadcast_bundle) return transfer::start_broadcast(target, call, slot);
  if (has_trait(given.kind, op_trait::allocating))
    return transfer::start_allocating(target, call, slot);
  comm::engine& engine = *target.engine;
  const bool sends = given.kind == op_kind::send_bundle;
  const transfer::readiness ready =
      sends ? transfer::prepare_tensors(engine, given.value, given.opts)
            : transfer::prepare_tensors(engine, given.terms, given.opts);
  comm::start_composed(engine, *target.state, call, slot,
                       [&call, sends, ready](comm::composed_op& op) {
                         return sends ? transfer::run_send(op, call.given, ready)
                                      : transfer::run_receive(op, call, ready);
                       });
}

void detail::start(open_offer& target, transfer_call& call, const asio::cancellation_slot& slot) {
  const auto ready = transfer::prepare_tensors(*target.engine, call.given.terms, call.given.opts);
  comm::start_composed(*target.engine, *target.state->comm, call, slot,
                       [&call, state = target.state, ready](comm::composed_op& op) {
                         return transfer::run_accept(op, call, state, ready);
                       });
}

}  // namespace convene
