// The collectives that allocate their results. The initiating thread checks the inputs and
// allocates; the composed operation compares the ranks' arguments, and then runs plain collectives
// on its lane.

#include <algorithm>
#include <deque>

#include <fmt/format.h>

#include "comm/comm_handle.hpp"
#include "tensor/checks.hpp"
#include "transfer/access.hpp"
#include "transfer/chunks.hpp"
#include "transfer/collectives.hpp"
#include "transfer/prologue.hpp"

namespace convene::transfer {
namespace {

using inputs = std::span<const const_strided_view>;

/// What the initiating thread hands to the composed operation.
struct prepared_call {
  prologue_args own;
  tensor output;
  std::vector<tensor> parts;  // Slices of `output`, if the result is a list.
  readiness ready;
};

bool takes_a_list(op_kind kind) noexcept { return has_trait(kind, detail::op_trait::list_input); }
bool gives_a_list(op_kind kind) noexcept {
  return kind == op_kind::all_gather_list || kind == op_kind::all_reduce_list;
}

/// The plain collective that does the work when there is one input.
op_kind plain_form(op_kind kind) noexcept {
  if (kind == op_kind::all_reduce_list) return op_kind::all_reduce;
  return is_reduction(kind) ? op_kind::reduce_scatter : op_kind::all_gather;
}

void check_inputs(op_kind kind, inputs in, const options& opts, std::size_t ranks) {
  if (kind == op_kind::reduce_scatter_list && in.size() != ranks) {
    core::raise(errc::invalid_argument, "the list has {} entries, but there are {} ranks",
                in.size(), ranks);
  }
  if (in.size() > manifest::max_tensors)
    core::raise(errc::limit_exceeded, "a list may have only {} entries", manifest::max_tensors);
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (const error e = kernels::check_memory(in[i].data(), in[i].size(), in[i].dtype(), "input"))
      throw exception(e);
    if (in[i].dtype() == in[0].dtype() && in[i].device() == in[0].device()) continue;
    core::raise(errc::invalid_argument, "entry 0 is {} on {}, but entry {} is {} on {}",
                to_string(in[0].dtype()), to_string(in[0].device()), i, to_string(in[i].dtype()),
                to_string(in[i].device()));
  }
  if (!is_reduction(kind) || in.empty()) return;
  if (const error e = kernels::check_reduction(in[0].dtype(), opts.op)) throw exception(e);
}

std::string description_of(op_kind kind, inputs in, const options& opts) {
  std::string lines;
  const auto out = std::back_inserter(lines);
  if (takes_a_list(kind)) fmt::format_to(out, "a list of {}\n", in.size());
  if (in.empty()) return lines;
  fmt::format_to(out, "{} {}\n", to_string(in[0].dtype()), name_place(in[0].device().is_cuda()));
  if (is_reduction(kind)) {
    fmt::format_to(out, "the reduction {}{}\n", to_string(opts.op),
                   opts.reproducible ? ", reproducible" : "");
  }
  for (std::size_t i = 0; i < in.size(); ++i) {
    fmt::format_to(out, "shape {}", to_string(in[i].shape()));
    takes_a_list(kind) ? fmt::format_to(out, " in entry {}\n", i) : fmt::format_to(out, "\n");
  }
  return lines;
}

/// Returns `of` with its first extent multiplied by `ranks`, or `divided` by it.
shape rescaled(const shape& of, std::size_t ranks, bool divided) {
  if (of.dimensions() == 0)
    core::raise(errc::invalid_argument, "the input is a scalar, which has no dimension 0");
  if (divided && of[0] % ranks != 0) {
    core::raise(errc::invalid_argument,
                "the input has shape {}, whose first extent is not divisible by the {} ranks",
                to_string(of), ranks);
  }
  std::vector<std::size_t> extents(of.begin(), of.end());
  extents[0] = divided ? of[0] / ranks : shape(ranks, of[0]).elements();
  return shape(extents);
}

shape shape_of_output(op_kind kind, inputs in, std::size_t rank, std::size_t ranks) {
  if (kind == op_kind::all_gather_list) return {ranks, in[0].size()};
  if (kind == op_kind::reduce_scatter_list) return in[rank].shape();
  if (kind != op_kind::all_reduce_list) return rescaled(in[0].shape(), ranks, is_reduction(kind));
  shape total(0);
  for (const const_strided_view& t : in) total = shape(total[0] + t.size());
  return total;
}

/// Cuts `whole` into `count` tensors that share its memory. They take the shapes of `in` in turn.
std::vector<tensor> divide(const tensor& whole, inputs in, std::size_t count) {
  const auto owner = std::make_shared<tensor>(whole);
  std::vector<tensor> parts;
  parts.reserve(count);
  auto* place = static_cast<std::byte*>(whole.data());
  for (std::size_t i = 0; i < count; ++i) {
    const tensor_view part(place, whole.dtype(), in[i % in.size()].shape(), whole.device());
    parts.emplace_back(part, owner);
    place += part.size_bytes();
  }
  return parts;
}

void fill_in(prepared_call& p, const detail::comm_handle& comm,
             const detail::transfer_args& given) {
  require_kind<op_kind::all_gather_tensor, op_kind::all_gather_list, op_kind::reduce_scatter_tensor,
               op_kind::reduce_scatter_list, op_kind::all_reduce_list>(given.kind);
  if (given.lacks_inputs) throw std::bad_alloc();
  const inputs in = given.inputs;
  const auto ranks = static_cast<std::size_t>(comm.state->ranks->size());
  const auto rank = static_cast<std::size_t>(comm.state->ranks->rank());
  check_inputs(given.kind, in, given.opts, ranks);
  p.own.set_description(description_of(given.kind, in, given.opts));
  if (in.empty()) return;
  const shape extents = shape_of_output(given.kind, in, rank, ranks);
  p.output = allocate(*comm.engine, in[0].dtype(), extents, in[0].device().is_cuda(), given.opts);
  p.ready = prepare_tensors(*comm.engine, in, given.opts,
                            {.reduced = is_reduction(given.kind), .just_allocated = true});
  p.own.failure = p.ready.failure;
  if (gives_a_list(given.kind))
    p.parts = divide(p.output, in, takes_a_list(given.kind) ? in.size() : ranks);
}

/// `all_reduce_list` on the host: copies the inputs into the output, and reduces that in place.
task reduce_fused(composed_op& op, inputs in, const prepared_call& p) {
  for (std::size_t i = 0; i < in.size(); ++i) {
    co_await copy_elements(op, kernels::buffer_cursor(p.parts[i]), kernels::buffer_cursor(in[i]));
    co_await op.yield_if_due(cost_per_tensor / 4);
  }
  co_await finish(op,
                  start_moving(op, {op_kind::all_reduce, p.output, p.output, 0, op.opts}, p.ready));
}

/// `all_reduce_list` on a GPU: NCCL reads the inputs directly, `max_nccl_calls` to a launch.
task reduce_in_batches(composed_op& op, inputs in, const prepared_call& p) {
  constexpr std::size_t window = 4;
  std::deque<comm::sub_op*> sub_ops;
  for (std::size_t first = 0; first < in.size(); first += max_nccl_calls) {
    std::vector<comm::piece> pieces;
    std::size_t elements = 0;
    for (std::size_t i = first; i < std::min(first + max_nccl_calls, in.size()); ++i) {
      if (!in[i].empty())
        pieces.push_back(
            {in[i].data(), p.parts[i].data(), in[i].size(), kernels::layout_of(in[i])});
      elements += in[i].size();
    }
    const tensor_view batch(p.parts[first].data(), p.output.dtype(), shape(elements),
                            p.output.device());
    if (elements > 0) {
      sub_ops.push_back(&start_moving(op, {op_kind::all_reduce, batch, batch, 0, op.opts}, p.ready,
                                      std::move(pieces)));
    }
    for (; sub_ops.size() >= window; sub_ops.pop_front()) co_await finish(op, *sub_ops.front());
    co_await op.yield_if_due(max_nccl_calls * cost_per_tensor / 4);
  }
  for (comm::sub_op* sub : sub_ops) co_await finish(op, *sub);
}

/// `reduce_scatter_list`: one `reduce` for each input, since their shapes may differ.
task reduce_each_to_its_rank(composed_op& op, inputs in, const prepared_call& p) {
  std::vector<comm::sub_op*> sub_ops;
  for (int root = 0; root < op.size; ++root) {
    const const_strided_view& entry = in[static_cast<std::size_t>(root)];
    if (entry.empty()) continue;
    const tensor_view out = root == op.rank ? tensor_view(p.output) : tensor_view();
    sub_ops.push_back(&start_moving(op, {op_kind::reduce, entry, out, root, op.opts}, p.ready));
    co_await op.yield_if_due(8 * cost_per_tensor);
  }
  for (comm::sub_op* sub : sub_ops) co_await finish(op, *sub);
}

task run_allocating(composed_op& op, detail::transfer_call& call, prepared_call& p) {
  const op_kind kind = call.given.kind;
  const inputs in = call.given.inputs;
  co_await run_prologue(op, p.own);
  if (kind == op_kind::reduce_scatter_list) {
    co_await reduce_each_to_its_rank(op, in, p);
  } else if (p.output.empty()) {
    // The output is empty on every rank, so no rank has anything to move.
  } else if (in.size() > 1 && p.output.device().is_cuda()) {
    co_await reduce_in_batches(op, in, p);
  } else if (in.size() > 1) {
    co_await reduce_fused(op, in, p);
  } else {
    comm::sub_op& sub = start_moving(op, {plain_form(kind), in[0], p.output, 0, op.opts}, p.ready);
    co_await finish(op, sub);
  }
  if (gives_a_list(kind)) {
    result_of<std::vector<tensor>>(call) = std::move(p.parts);
  } else {
    result_of<tensor>(call) = std::move(p.output);
  }
}

}  // namespace

void start_allocating(detail::comm_handle& comm, detail::transfer_call& call,
                      const asio::cancellation_slot& slot) {
  prepared_call p;
  try {
    fill_in(p, comm, call.given);
  } catch (const std::exception&) {
    p.own.failure = core::to_error(std::current_exception());
  }
  comm::start_composed(*comm.engine, *comm.state, call, slot,
                       [&call, made = std::move(p)](composed_op& op) mutable {
                         return run_allocating(op, call, op.keep<prepared_call>(std::move(made)));
                       });
}

}  // namespace convene::transfer
