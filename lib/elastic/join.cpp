// `admit` and `join` as operations on a communicator. Each is a composed collective that takes its
// place in the order, and then waits for a `merger`, which runs on a strand outside the engine.

#include <asio/co_spawn.hpp>
#include <asio/post.hpp>

#include <convene/acceptor.hpp>

#include "comm/comm_handle.hpp"
#include "comm/settings.hpp"
#include "core/strand.hpp"
#include "elastic/merger.hpp"
#include "elastic/open_request.hpp"
#include "transfer/prologue.hpp"

namespace convene::elastic {
namespace {

using comm::composed_op;
using detail::op_kind;

error check_arguments(const composed_op& op, const detail::join_args& given) try {
  comm::check_settings(op.engine.settings.origin->settings);
  if (given.root < 0 || given.root >= op.size)
    return transfer::no_such_rank(given.root, op.size, "root");
  const bool is_root = op.rank == given.root;
  if (given.kind == op_kind::admit) {
    if (is_root == (given.request && !given.request->is_answered())) return {};
    return error(errc::invalid_argument, is_root
                                             ? "the root's request is empty, or has been answered"
                                             : "only the root may pass a request");
  }
  if (!is_root) return {};
  comm::check_settings(comm::on_its_own(given.where));
  parse_acceptors(given.where);
  if (given.note.size() <= join_request::max_note_bytes) return {};
  return core::failure(errc::limit_exceeded, "the note is longer than {} bytes",
                       join_request::max_note_bytes);
} catch (const exception& e) {
  return e.error();
}

/// Passes a merger's outcome to its operation, if that is still running. The engine's lock guards
/// it.
struct handover {
  composed_op* op = nullptr;
  bool has_ended = false;
  error failure;
  communicator world;
};

void spawn(const std::shared_ptr<merger>& steps, const std::shared_ptr<comm::engine>& engine,
           const std::shared_ptr<handover>& to) {
  const auto on_end = [steps, engine, to](const std::exception_ptr& thrown, communicator world) {
    // It waits, so that a world which nobody takes is dropped here, and not under the lock.
    engine->enter_and_wait([&] {
      if (to->op == nullptr) return;
      to->has_ended = true;
      to->failure = thrown ? core::to_error(thrown) : error();
      to->world = std::move(world);
      to->op->wake();
    });
  };
  asio::co_spawn(steps->strand(), steps->run(), on_end);
}

composed_op::task run_join(composed_op& op, detail::join_call& call) {
  op.on_outcome = [&call](const error& failure) {
    if (call.given.request) call.given.request->refuse(failure);
  };
  auto& own = op.keep<transfer::prologue_args>();
  own.set_description(fmt::format("root {}\n", call.given.root));
  own.failure = check_arguments(op, call.given);
  co_await transfer::run_prologue(op, own);

  const std::shared_ptr<comm::engine> engine = op.engine.share();
  const auto& to = op.keep<std::shared_ptr<handover>>(std::make_shared<handover>());
  const auto& steps = op.keep<std::shared_ptr<merger>>(std::make_shared<merger>(
      core::make_erased_strand(engine->executor()),
      detail::comm_handle::make_handle(engine, op.lane()), std::move(call.given)));
  const auto interrupt = [&op, &steps](const error& cause) {
    op.engine.post_work([steps, cause] {
      asio::post(steps->strand(), [steps, cause] { steps->interrupt(cause); });
    });
  };
  to->op = &op;
  op.intercepts_failure = interrupt;
  op.awaited = [&op] { return op.awaited_on_lane(); };
  op.on_outcome = [&to, interrupt](const error& failure) {
    to->op = nullptr;
    if (!to->has_ended) interrupt(failure);
  };
  engine->post_work([steps, engine, to] { spawn(steps, engine, to); });
  while (!to->has_ended) co_await op.event();
  op.intercepts_failure = nullptr;
  if (to->failure) throw exception(to->failure);
  detail::result_of<communicator>(call) = std::move(to->world);
}

}  // namespace
}  // namespace convene::elastic

namespace convene::detail {

join_args admit_args(std::shared_ptr<open_request> request, int root, const options& opts) {
  if (request) request->is_with_admit = true;
  return {op_kind::admit, root, opts, std::move(request), config(), {}};
}

join_args join_args_of(config where, std::string_view note, const options& opts) {
  // One byte too many is enough to refuse a note, however long it is.
  join_args args{op_kind::join,
                 0,
                 opts,
                 nullptr,
                 std::move(where),
                 std::string(note.substr(0, join_request::max_note_bytes + 1))};
  if (!opts.timeout && !opts.deadline) args.opts.timeout = args.where.connect_timeout;
  return args;
}

std::shared_ptr<comm_handle> lone_process(const asio::any_io_executor& executor,
                                          const config& settings) {
  const auto origin = std::make_shared<comm::world_origin>();
  origin->settings = comm::on_its_own(settings);
  comm::engine_settings bare;
  bare.timeout = settings.timeout;
  bare.liveness = settings.liveness;
  bare.origin = origin;
  const int rank = 0;
  return handle_of(comm_handle::open_world(
      comm::engine::create(executor, bare, nullptr, link::make_local_hub(rank, 1), {&rank, 1})));
}

std::shared_ptr<comm_handle> lone_process(const open_request* request) {
  if (request == nullptr)
    core::raise(errc::invalid_argument, "admit: the request is empty, or has been answered");
  return lone_process(request->executor, *request->settings);
}

void start(comm_handle& target, join_call& call, const asio::cancellation_slot& slot) {
  comm::start_composed(*target.engine, *target.state, call, slot,
                       [&call](comm::composed_op& op) { return elastic::run_join(op, call); });
}

}  // namespace convene::detail
