#include "comm/compare_calls.hpp"

#include <algorithm>

#include "core/failure.hpp"

namespace convene::comm {
namespace {

using digest = call_log::digest;

template <class T>
tensor_view bytes_of(std::span<T> objects) noexcept {
  return {const_cast<std::remove_const_t<T>*>(objects.data()), dtype::uint8,
          shape(objects.size_bytes())};
}

composed_op::task find_difference(composed_op& op, const call_log& own, std::span<const digest> all,
                                  comparison& result) {
  std::vector<std::size_t> sizes;
  std::size_t total = 0;
  for (const digest& each : all) {
    sizes.push_back(each.calls * sizeof(logged_call));
    total += each.calls;
  }
  const std::span<const logged_call> calls(op.keep<std::vector<logged_call>>(total));
  detail::op_args args(detail::op_kind::all_gather_v, bytes_of(own.calls()), bytes_of(calls), 0,
                       {});
  args.extras.edit().recv_counts = std::move(sizes);
  co_await finish(op, op.start(std::move(args), {.via_mesh = true}));

  std::vector<std::span<const logged_call>> logs;
  for (std::size_t first = 0; const digest& each : all)
    logs.push_back(calls.subspan(std::exchange(first, first + each.calls), each.calls));
  result.mismatch = first_difference(logs, result.noun);
}

}  // namespace

composed_op::task compare_calls(composed_op& op, const call_log& own, comparison& result) {
  const std::span all(op.keep<std::vector<digest>>(static_cast<std::size_t>(op.size)));
  const std::span mine = all.subspan(static_cast<std::size_t>(op.rank), 1);
  // A rank that has failed sends a digest that matches no other. Those then wait for its log, and
  // get its error instead.
  mine[0] =
      result.failure
          ? digest{.collectives = scramble(static_cast<std::uint64_t>(op.rank) + 1), .calls = 1}
          : own.summarise(op.rank, op.size);
  sub_op& gathering = op.start({detail::op_kind::all_gather, bytes_of(mine), bytes_of(all), 0, {}},
                               {.via_mesh = true, .prologue = result.is_prologue});
  if (result.failure) throw exception(core::on_rank(op.rank, result.failure));
  co_await finish(op, gathering);
  result.uses_gpus = std::ranges::any_of(all, &digest::uses_gpu);
  if (!call_log::match(all)) co_await find_difference(op, own, all, result);
}

}  // namespace convene::comm
