// Sending and receiving bundles, and the offers in between.

#include <convene/transfer.hpp>

#include "comm/membership.hpp"
#include "transfer/access.hpp"
#include "transfer/collectives.hpp"
#include "transfer/protocol.hpp"

namespace convene::detail {

/// A line whose offer has been heard. It does not count as a handle to the communicator.
class open_offer {
 public:
  /// What only the engine's lock guards. It outlives the handles, until the engine hears of that.
  struct answer {
    std::shared_ptr<comm::session> group;
    mesh::line* line;  ///< Null once it has been answered.
    manifest offered;
  };

  open_offer(comm::errand& e, const manifest& offered)
      : engine(std::static_pointer_cast<comm::engine>(e.host.shared_from_this())),
        state(std::make_shared<answer>(answer{e.group.self, nullptr, offered})) {}
  open_offer(const open_offer&) = delete;
  open_offer& operator=(const open_offer&) = delete;
  ~open_offer() { decline({}); }

  /// Takes the errand's line.
  static offer make_handle(comm::errand& e, const manifest& offered) {
    offer handle;
    handle.state_ = std::make_shared<open_offer>(e, offered);
    handle.manifest_ = offered;
    handle.sender_ = e.group.ranks->rank_of(e.line().peer);
    handle.state_->state->line = &e.release_line();
    return handle;
  }

  void decline(std::string reason) const {
    engine->attend([s = state, why = std::move(reason)](mesh::node& node) {
      if (s->line == nullptr) return;
      const int rank = s->group->ranks->rank();
      const std::string message =
          fmt::format("declined by rank {}{}{}", rank, why.empty() ? "" : ": ", why);
      node.hang_up(*std::exchange(s->line, nullptr), error(errc::cancelled, message, {rank}));
    });
  }

  const std::shared_ptr<comm::engine> engine;
  const std::shared_ptr<answer> state;
};

}  // namespace convene::detail

namespace convene::transfer {
namespace {

using detail::transfer_call;

mesh::topic bundle_topic(const errand& e) noexcept {
  return {mesh::topic_kind::bundle, e.opts.tag};
}

task send_script(errand& e, const detail::transfer_request& given, clearance ready) {
  require_rank(e, given.peer, "peer");
  ready.require(e);
  e.take_line(e.node.dial(*e.group.lane, given.peer, bundle_topic(e)));
  const gift g{given.value, ready};
  co_await give(e, g);
}

task receive_script(errand& e, transfer_call& call, clearance targets) {
  const int peer = call.given.peer;
  if (peer != any_rank) require_rank(e, peer, "peer");
  targets.require(e);
  e.listen(peer == any_rank ? mesh::any_peer : peer, bundle_topic(e));
  while (!e.has_line()) co_await e.event();
  auto& offered = e.keep<manifest>();
  co_await hear_offer(e, call.given.terms, offered);
  if (call.given.kind == op_kind::recv_offer) {
    result_of<offer>(call) = detail::open_offer::make_handle(e, offered);
  } else {
    co_await take(e, offered, call.given.terms, targets, result_of<bundle>(call));
  }
}

task accept_script(errand& e, transfer_call& call,
                   std::shared_ptr<detail::open_offer::answer> state, clearance targets) {
  if (state->line == nullptr)
    refuse(e, errc::invalid_argument, "the offer has been answered already");
  e.take_line(*std::exchange(state->line, nullptr));
  targets.require(e);
  co_await take(e, e.keep<manifest>(state->offered), call.given.terms, targets,
                result_of<bundle>(call));
}

}  // namespace
}  // namespace convene::transfer

namespace convene {

void offer::decline(std::string reason) const {
  if (state_) state_->decline(std::move(reason));
}

const std::shared_ptr<detail::membership>& detail::group_of(const communicator& handle) noexcept {
  return membership::of(handle);
}

void detail::throw_empty_handle(op_kind operation) {
  core::raise(errc::invalid_argument, "{}: the handle is empty", to_string(operation));
}

const asio::any_io_executor& detail::executor_of(const open_offer& target) noexcept {
  return target.engine->executor();
}

void detail::run_out_of_memory(open_offer& target) noexcept { target.engine->run_out_of_memory(); }

void detail::start(membership& target, transfer_call& call, const asio::cancellation_slot& slot) {
  const transfer_request& given = call.given;
  if (given.kind == op_kind::broadcast_bundle) return transfer::start_broadcast(target, call, slot);
  if (given.kind > op_kind::broadcast_bundle) return transfer::start_allocating(target, call, slot);
  comm::engine& host = *target.engine;
  const bool sends = given.kind == op_kind::send_bundle;
  const transfer::clearance ready = sends ? transfer::clear(host, given.value.tensors(), given.opts)
                                          : transfer::clear(host, given.terms, given.opts);
  host.start_errand(*target.session, call, slot, [&call, sends, ready](comm::errand& e) {
    return sends ? transfer::send_script(e, call.given, ready)
                 : transfer::receive_script(e, call, ready);
  });
}

void detail::start(open_offer& target, transfer_call& call, const asio::cancellation_slot& slot) {
  const auto ready = transfer::clear(*target.engine, call.given.terms, call.given.opts);
  target.engine->start_errand(*target.state->group, call, slot,
                              [&call, state = target.state, ready](comm::errand& e) {
                                return transfer::accept_script(e, call, state, ready);
                              });
}

}  // namespace convene
