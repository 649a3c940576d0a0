// `all_to_all_rows`: the ranks compare their rows' shapes, and exchange the counts over the mesh.
// Each then allocates its result, and one `all_to_all_v` on the private lane moves the rows.

#include <convene/all_to_all_rows.hpp>

#include "comm/comm_handle.hpp"
#include "tensor/checks.hpp"
#include "transfer/access.hpp"
#include "transfer/devices.hpp"
#include "transfer/prologue.hpp"

namespace convene::transfer {
namespace {

/// What the initiating thread hands to the composed operation, which adds the result.
struct row_exchange {
  prologue_args own;
  dtype type{};
  shape row;
  bool on_gpu = false;
  readiness ready;
  received_rows result;
};

/// Empty if the sum overflows.
std::optional<std::size_t> total_of(std::span<const std::size_t> counts) noexcept {
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    if (__builtin_add_overflow(total, count, &total)) return std::nullopt;
  }
  return total;
}

void check_row_counts(std::span<const std::size_t> counts, const shape& extents, int ranks) {
  if (extents.dimensions() == 0)
    core::raise(errc::invalid_argument, "the input is a scalar, which has no rows");
  if (std::ssize(counts) != ranks) {
    core::raise(errc::invalid_argument, "send_counts has {} entries, but there are {} ranks",
                counts.size(), ranks);
  }
  const std::optional<std::size_t> total = total_of(counts);
  if (!total) core::raise(errc::invalid_argument, "send_counts add up to over 2^64");
  if (*total != extents[0]) {
    core::raise(errc::invalid_argument, "send_counts add up to {}, but the input has {} rows",
                *total, extents[0]);
  }
}

row_exchange prepare_rows(const detail::comm_handle& comm, const detail::rows_call& call) try {
  if (call.args.lacks_extras) throw std::bad_alloc();
  const const_strided_view& in = call.in;
  if (const error e = kernels::check_memory(in.data(), in.size(), in.dtype(), "input"))
    throw exception(e);
  check_row_counts(call.args.extras->send_counts, in.shape(), comm.state->ranks->size());
  row_exchange x;
  x.type = in.dtype();
  x.row = shape(std::span(in.shape().begin() + 1, in.shape().end()));
  x.on_gpu = in.device().is_cuda();
  x.own.set_description(fmt::format("{} {}\nrows of shape {}\n", to_string(x.type),
                                    name_place(x.on_gpu), to_string(x.row)));
  x.ready = prepare_tensors(*comm.engine, std::span(&in, 1), call.args.opts);
  x.own.failure = x.ready.failure;
  x.result.counts.resize(call.args.extras->send_counts.size());
  return x;
} catch (const std::exception&) {
  row_exchange failed;
  failed.own.failure = core::to_error(std::current_exception());
  return failed;
}

shape shape_of_rows(const composed_op& op, const row_exchange& x) {
  const std::optional<std::size_t> total = total_of(x.result.counts);
  if (!total || *total > shape::max_elements / std::max<std::size_t>(x.row.elements(), 1))
    fail(op, errc::limit_exceeded, "the rows that it is sent are too many for one tensor");
  std::array<std::size_t, shape::max_dimensions> extents{*total};
  std::ranges::copy(x.row, extents.begin() + 1);
  return shape(std::span(extents).first(x.row.dimensions() + 1));
}

task allocate_rows(composed_op& op, row_exchange& x) {
  const shape extents = shape_of_rows(op, x);
  tensor& rows = x.result.rows;
  if (x.on_gpu) {
    // The new event is later on the same stream than the input's, and so stands for both.
    const std::function<void()> on_gpu = [&] {
      rows = allocate(op.engine, x.type, extents, true, op.opts);
      if (rows.empty()) return;
      const const_strided_view view = rows;
      x.ready = prepare_tensors(op.engine, std::span(&view, 1), op.opts, {.just_allocated = true});
    };
    co_await op.upcall("allocating the rows", on_gpu);
    x.ready.require(op);
    co_return;
  }
  try {
    rows = allocate(op.engine, x.type, extents, false, op.opts);
  } catch (const std::bad_alloc&) {
    // The peers chose the size, so only this operation fails. A `bad_alloc` would fail the engine.
    fail(op, errc::limit_exceeded, "there is no memory for its rows, {} {}", to_string(x.type),
         to_string(extents));
  }
}

detail::op_args moving_rows(const composed_op& op, const detail::rows_call& call,
                            const row_exchange& x) {
  detail::op_args args(op_kind::all_to_all_v, call.in, x.result.rows, 0, op.opts);
  args.extras.edit().send_counts = call.args.extras->send_counts;
  args.extras.edit().recv_counts = x.result.counts;
  for (std::size_t& count : args.extras.edit().send_counts) count *= x.row.elements();
  for (std::size_t& count : args.extras.edit().recv_counts) count *= x.row.elements();
  // An empty buffer of uint8 would pass for `{}`, which counts as being on the host.
  if (x.type == dtype::uint8) args.in.type = args.out.type = dtype::int8;
  return args;
}

task run_all_to_all_rows(composed_op& op, detail::rows_call& call, row_exchange& x) {
  co_await run_prologue(op, x.own);
  co_await finish(
      op, op.start({op_kind::all_to_all, call.args.extras->send_counts, x.result.counts, 0, {}},
                   {.via_mesh = true}));
  co_await allocate_rows(op, x);
  comm::sub_op& moving = start_moving(op, moving_rows(op, call, x), x.ready);
  co_await finish(op, moving);
  detail::result_of<received_rows>(call) = std::move(x.result);
}

}  // namespace
}  // namespace convene::transfer

void convene::detail::start(comm_handle& target, rows_call& call,
                            const asio::cancellation_slot& slot) {
  comm::start_composed(
      *target.engine, *target.state, call, slot,
      [&call, prepared = transfer::prepare_rows(target, call)](comm::composed_op& op) mutable {
        return transfer::run_all_to_all_rows(op, call,
                                             op.keep<transfer::row_exchange>(std::move(prepared)));
      });
}
