#include "comm/start.hpp"

#include "comm/agree_op.hpp"
#include "comm/backend_op.hpp"
#include "comm/close_op.hpp"
#include "comm/comm_handle.hpp"
#include "comm/device_group.hpp"
#include "comm/p2p_op.hpp"
#include "comm/shrink_op.hpp"
#include "comm/split_op.hpp"
#include "comm/validate.hpp"
#include "comm/watch_op.hpp"

namespace convene::comm {
namespace {

using detail::op_kind;

/// The results of the checks that the initiating thread makes, since they must not hold the lock.
struct checked_ahead {
  std::shared_ptr<const backends::preparation> prepared;  // Set for data on a GPU.
  error of_layouts;
};

/// Checks a user's collective, send or receive, and chooses its path.
void check_and_start(op_start&& start, checked_ahead&& ahead) {
  auto& prepared = ahead.prepared;
  const offloader& backend = start.engine.offloader;
  const detail::op_args& args = start.call.args;
  const int rank = start.comm.ranks->rank();
  const bool offloadable = suits_backend(args.kind) && !args.internal;
  // A split may go on, since it has no buffers that the drop could have freed.
  if (start.was_dropped() && args.kind != op_kind::split)
    return start.reject(error(errc::cancelled));
  const bool host_only = !offloadable || !backend.is_open();
  if (const error cause = validate(args, rank, start.comm.ranks->size(), host_only))
    return start.reject(cause);
  if (ahead.of_layouts) return start.reject(ahead.of_layouts);
  if (prepared && prepared->failure) return start.reject(prepared->failure);
  const mesh::signature sig = signature_of(args, rank);
  if (backend.takes(offloadable, prepared.get()))
    return start_offloaded(std::move(start), sig, {.prepared = std::move(prepared)});
  if (start.engine.fast.try_take(start, sig)) return;
  // A barrier is how `connect` waits for the world's GPUs.
  const bool awaits_gpus = backend.has_gpu() && args.kind == op_kind::barrier;
  start_data_op(std::move(start), sig, {.needs_setup = awaits_gpus});
}

/// Starts any user's call but `close` and the composed ones. A new `comm_op` needs a line here.
void start_plain(op_start&& start, checked_ahead&& ahead) {
  core::pool& pool = start.engine.pool;
  const op_kind kind = start.call.args.kind;
  if (kind == op_kind::failed) return (new (pool) watch_op(std::move(start)))->start();
  // An internal call is a step of an operation that a `close` waits for.
  if (start.call.args.internal ? start.comm.ctx == nullptr : start.comm.closing)
    return start.complete(start.comm.has_been_closed());
  if (kind == op_kind::shrink) return (new (pool) shrink_op(std::move(start)))->start();
  if (kind == op_kind::agree) return (new (pool) agree_op(std::move(start)))->start();
  check_and_start(std::move(start), std::move(ahead));
}

/// If memory runs out, it sets `call.result`, which fails the engine.
error check_layouts(const offloader& backend, detail::comm_call& call,
                    const mesh::group& ranks) try {
  const detail::op_args& args = call.args;
  if (!args.extras->layouts.any()) return {};
  if (error e = validate_layouts(args, ranks.rank(), ranks.size())) return e;
  if (args.extras->layouts.in != nullptr && args.reads_input(ranks.rank()) &&
      args.in.where.is_cuda()) {
    if (error e = backend.check_on_gpu(*args.extras->layouts.in, "the input")) return e;
  }
  if (args.extras->layouts.out == nullptr || !args.uses_output(ranks.rank()) ||
      args.out.where.is_host())
    return {};
  return backend.check_on_gpu(*args.extras->layouts.out, "the output");
} catch (const std::bad_alloc&) {
  call.result = core::out_of_memory();
  return {};
}

}  // namespace

void start_data_op(op_start&& start, const mesh::signature& sig, data_path&& path) {
  core::pool& pool = start.engine.pool;
  if (path.via_backend) {
    (new (pool) backend_op(std::move(start), std::move(path)))->start(sig);
  } else if (sig.kind == op_kind::split) {
    (new (pool) split_op(std::move(start), path))->start(sig);
  } else if (is_collective(sig.kind)) {
    (new (pool) collective_op(std::move(start), path))->start(sig);
  } else {
    (new (pool) p2p_op(std::move(start), path))->start(sig);
  }
}

void start_offloaded(op_start&& start, const mesh::signature& sig, data_path&& path) {
  const offloader& backend = start.engine.offloader;
  if (const error cause =
          backend.dispatcher().check(start.call.args, sig, start.comm.ranks->rank()))
    return start.reject(cause);
  path.via_backend = true;
  path.needs_setup = backend.has_gpu();
  if (path.needs_setup && is_collective(sig.kind)) {
    if (const auto rank = start.comm.root().gpus->member_without_gpu()) {
      return start.reject(core::failure(
          errc::unsupported,
          "the tensors are on a GPU, but rank {} has none; split off the ranks that have one",
          *rank));
    }
  }
  start_data_op(std::move(start), sig, std::move(path));
}

}  // namespace convene::comm

void convene::detail::start(comm_handle& comm, comm_call& op, const asio::cancellation_slot& slot) {
  comm::engine& engine = *comm.engine;
  if (op.args.kind == op_kind::close) {
    return engine.start(*comm.state, op, slot, [closed = comm.state](comm::op_start&& start) {
      core::pool& pool = start.engine.pool;
      (new (pool) comm::close_op(std::move(start), closed))->start();
    });
  }
  // A collective can tell its peers of this failure. The other end of a transfer would wait for
  // ever.
  if (op.args.lacks_extras && !is_collective(op.args.kind)) [[unlikely]]
    op.result = core::out_of_memory();
  if (!engine.offloader.has_gpu() && !op.args.extras->layouts.any()) {
    return engine.start(*comm.state, op, slot,
                        [](comm::op_start&& start) { comm::start_plain(std::move(start), {}); });
  }
  comm::checked_ahead checked{
      engine.offloader.has_gpu() ? engine.offloader.prepare(*comm.state, op) : nullptr,
      comm::check_layouts(engine.offloader, op, *comm.state->ranks)};
  engine.start(*comm.state, op, slot, [ahead = std::move(checked)](comm::op_start&& start) mutable {
    comm::start_plain(std::move(start), std::move(ahead));
  });
}
