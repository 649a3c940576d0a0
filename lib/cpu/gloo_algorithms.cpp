// Calls Gloo's collectives, unmodified. Gloo's own copies and reductions cannot yield, so it is
// given pieces of bounded size, and large local copies are made outside it.

#include "cpu/gloo_algorithms.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/failure.hpp"
#include "cpu/gloo_transport.hpp"
#include "cpu/routes.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {
namespace {

using detail::op_kind;

// The most that one call to Gloo reduces. It bounds the scratch, and stays in the cache between the
// reduce-scatter and the all-gather of Gloo's ring algorithm.
constexpr std::size_t chunk_bytes = std::size_t{2} << 20;

/// Sets the buffers and the kernel. Gloo needs only an element's size, since the kernel is ours.
template <class Options>
void set_elements(Options& opts, gloo_session& session, dtype type, const std::byte* in,
                  std::byte* out, std::size_t count) {
  const std::size_t bytes = count * size_of(type);
  const auto set = [&]<class T>(T /*element*/) {
    if (in != out) opts.template setInput<T>(session.buffer(in, bytes));
    opts.template setOutput<T>(session.buffer(out, bytes));
  };
  if (size_of(type) == 1) set(std::uint8_t());
  if (size_of(type) == 2) set(std::uint16_t());
  if (size_of(type) == 4) set(std::uint32_t());
  if (size_of(type) == 8) set(std::uint64_t());
  if (size_of(type) == 16) set(std::array<std::uint64_t, 2>());

  const auto fold = kernels::find_fold(type, session.operation().args.opts.op);
  opts.setReduceFunction([fold](void* result, const void* a, const void* b, std::size_t n) {
    const std::array sources{static_cast<const std::byte*>(a), static_cast<const std::byte*>(b)};
    fold(static_cast<std::byte*>(result), sources, n, 1);
  });
  opts.setMaxSegmentSize(slice_bytes);
}

void reduce_chunk(gloo_session& session, dtype type, const std::byte* in, std::byte* out,
                  std::size_t count) {
  const detail::op_args& args = session.operation().args;
  if (args.kind == op_kind::reduce) {
    gloo::ReduceOptions opts(session.context());
    set_elements(opts, session, type, in, out, count);
    opts.setRoot(args.peer);
    gloo::reduce(opts);
  } else {
    // BCUBE takes fewer steps, but reduces whole buffers at once.
    using algorithm = gloo::AllreduceOptions::Algorithm;
    gloo::AllreduceOptions opts(session.context());
    set_elements(opts, session, type, in, out, count);
    opts.setAlgorithm(count * size_of(type) <= slice_bytes ? algorithm::BCUBE : algorithm::RING);
    gloo::allreduce(opts);
  }
}

/// Converts or divides `from` into `to` with `kernel`, yielding between slices.
void convert(gloo_session& session, kernels::fold_function kernel, detail::buffer<std::byte> to,
             const std::byte* from, dtype from_type, int divisor) {
  const std::size_t step = slice_bytes / std::max(size_of(to.type), size_of(from_type));
  for (std::size_t done = 0; done < to.count; done += step) {
    if (done > 0) session.yield();
    const std::byte* source = from + done * size_of(from_type);
    kernel(to.data + done * size_of(to.type), {&source, 1}, std::min(step, to.count - done),
           divisor);
  }
}

/// 16-bit floats travel as float32, so that they are rounded only once.
void reduction(gloo_session& session) {
  const call& c = session.operation();
  const detail::op_args& args = c.args;
  const bool half = kernels::is_half(c.type);
  const bool gets_result = args.uses_output(c.rank);
  const dtype wide = half ? dtype::float32 : c.type;
  const int divisor = kernels::divisor_of(args.opts.op, c.size);
  const std::size_t chunk = std::min(args.in.count, chunk_bytes / size_of(wide));
  const core::pooled_array<std::byte> scratch(c.pool,
                                              half || !gets_result ? chunk * size_of(wide) : 0);

  for (std::size_t done = 0; done < args.in.count; done += chunk) {
    const std::size_t count = std::min(chunk, args.in.count - done);
    const std::byte* in = args.in.data + done * size_of(c.type);
    std::byte* out = gets_result ? args.out.data + done * size_of(c.type) : nullptr;
    std::byte* work = scratch.empty() ? out : scratch.data();
    if (half) convert(session, kernels::find_widen(c.type), {work, count, wide}, in, c.type, 1);
    reduce_chunk(session, wide, half ? work : in, work, count);
    if (gets_result && (half || divisor != 1)) {
      const auto last =
          half ? kernels::find_narrow(c.type) : kernels::find_fold(wide, args.opts.op);
      convert(session, last, {out, count, c.type}, work, wide, divisor);
    }
  }
}

void barrier(gloo_session& session) {
  gloo::BarrierOptions opts(session.context());
  gloo::barrier(opts);
}

void broadcast(gloo_session& session) {
  const detail::op_args& args = session.operation().args;
  gloo::BroadcastOptions opts(session.context());
  opts.setOutput<std::byte>(session.buffer(args.out.data, args.out.bytes()));
  opts.setRoot(args.peer);
  gloo::broadcast(opts);
}

/// This and `all_gather_v` run in place: `after_own_copy` has put this rank's piece in the output.
void all_gather(gloo_session& session) {
  const detail::op_args& args = session.operation().args;
  gloo::AllgatherOptions opts(session.context());
  opts.setOutput<std::byte>(session.buffer(args.out.data, args.out.bytes()));
  gloo::allgather(opts);
}

void all_gather_v(gloo_session& session) {
  const call& c = session.operation();
  std::vector<std::size_t> sizes = c.args.extras->recv_counts;
  for (std::size_t& size : sizes) size *= size_of(c.type);
  gloo::AllgathervOptions opts(session.context());
  opts.setOutput<std::byte>(session.buffer(c.args.out.data, c.args.out.bytes()), std::move(sizes));
  gloo::allgatherv(opts);
}

void gather(gloo_session& session) {
  const call& c = session.operation();
  const std::size_t piece = c.args.in.bytes();
  const auto rank = static_cast<std::size_t>(c.rank);
  for (std::size_t offset = 0; offset < piece; offset += slice_bytes) {
    const std::size_t bytes = std::min(slice_bytes, piece - offset);
    gloo::GatherOptions opts(session.context());
    opts.setRoot(c.args.peer);
    opts.setInput<std::byte>(session.buffer(c.args.in.data + offset, bytes));
    if (c.rank == c.args.peer) {
      // Gloo assumes that the ranks' slices are adjacent, and they are not. `slice_of` places each
      // receive, and the base is offset so that Gloo's local copy lands on the root's own slice.
      const auto slice_of = [&](int peer) {
        return c.args.out.data + static_cast<std::size_t>(peer) * piece + offset;
      };
      opts.setOutput<std::byte>(session.buffer(slice_of(c.rank) - rank * bytes,
                                               static_cast<std::size_t>(c.size) * bytes, slice_of));
    }
    gloo::gather(opts);
    if (offset + bytes < piece) session.yield();
  }
}

void scatter(gloo_session& session) {
  const call& c = session.operation();
  const std::size_t piece = c.args.out.bytes();
  for (std::size_t offset = 0; offset < piece; offset += slice_bytes) {
    const std::size_t bytes = std::min(slice_bytes, piece - offset);
    gloo::ScatterOptions opts(session.context());
    opts.setRoot(c.args.peer);
    opts.setOutput<std::byte>(session.buffer(c.args.out.data + offset, bytes));
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> slices;
    for (std::size_t from = offset; c.rank == c.args.peer && from < c.args.in.bytes();
         from += piece) {
      slices.push_back(session.buffer(c.args.in.data + from, bytes));
    }
    opts.setInputs<std::byte>(std::move(slices));
    gloo::scatter(opts);
  }
}

/// `all_to_all` or `all_to_all_v`, with this rank's own piece left out.
void all_to_all(gloo_session& session) {
  call& c = session.operation();
  const routes all(c);
  std::vector<std::int64_t> send_sizes(all.size());
  std::vector<std::int64_t> receive_sizes(all.size());
  for (std::size_t peer = 0; peer < all.size(); ++peer) {
    if (std::cmp_equal(peer, c.rank)) continue;
    send_sizes[peer] = std::ssize(all[peer].send.value());
    receive_sizes[peer] = std::ssize(all[peer].receive.value());
  }
  const route& own = all.of(c.rank);
  const std::size_t own_bytes = own.send.value().size();
  gloo::AlltoallvOptions opts(session.context());
  opts.setInput<std::byte>(
      session.buffer(c.args.in.data, c.args.in.bytes() - own_bytes,
                     [&](int peer) { return all.of(peer).send.value().data(); }),
      std::move(send_sizes));
  opts.setOutput<std::byte>(
      session.buffer(c.args.out.data, c.args.out.bytes() - own_bytes,
                     [&](int peer) { return all.of(peer).receive.value().data(); }),
      std::move(receive_sizes));
  gloo::alltoallv(opts);
}

task after_own_copy(call& c, gloo_runtime& runtime, void (*algorithm)(gloo_session&)) {
  const routes all(c);
  co_await copy_own(c, all);
  co_await run_on_fiber(c, runtime, algorithm);
}

}  // namespace

task run_on_gloo(call& c, gloo_runtime& runtime) {
  switch (c.args.kind) {
    case op_kind::barrier:
      return run_on_fiber(c, runtime, barrier);
    case op_kind::broadcast:
      return run_on_fiber(c, runtime, broadcast);
    case op_kind::gather:
      return run_on_fiber(c, runtime, gather);
    case op_kind::scatter:
      return run_on_fiber(c, runtime, scatter);
    case op_kind::all_gather:
      return after_own_copy(c, runtime, all_gather);
    case op_kind::all_gather_v:
      return after_own_copy(c, runtime, all_gather_v);
    case op_kind::all_to_all:
    case op_kind::all_to_all_v:
      return after_own_copy(c, runtime, all_to_all);
    case op_kind::all_reduce:
    case op_kind::reduce:
      return run_on_fiber(c, runtime, reduction);
    default:
      core::raise(errc::unsupported, "Gloo has no {}", to_string(c.args.kind));
  }
}

}  // namespace convene::cpu
