// The collectives that allocate their results.

#include <convene/allocating.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

using detail::op_kind;

struct shaped_call {
  op_kind kind;
  std::vector<shape> shapes;
  dtype type = dtype::int32;
  reduce_op op = reduce_op::sum;
};

bytes input_of(const shaped_call& call, std::size_t entry, int rank) {
  return orderless_elements(call.type, call.shapes[entry].elements(),
                            100 * entry + static_cast<std::size_t>(rank));
}

std::vector<tensor> inputs_of(const communicator& world, const shaped_call& call) {
  std::vector<tensor> inputs;
  for (const shape& extents : call.shapes) {
    const bytes data = input_of(call, inputs.size(), world.rank());
    inputs.push_back(placed(home_of(world), tensor_of(data, call.type, extents)));
  }
  return inputs;
}

shape with_rows(const shape& extents, std::size_t rows) {
  std::vector all(extents.begin(), extents.end());
  all[0] = rows;
  return shape(all);
}

std::vector<tensor> results_of(const communicator& world, const shaped_call& call) {
  const auto size = static_cast<std::size_t>(world.size());
  const auto rank = static_cast<std::size_t>(world.rank());
  std::vector<tensor> results;
  for (std::size_t i = 0; i < call.shapes.size(); ++i) {
    const shape& extents = call.shapes[i];
    std::vector<bytes> all;
    bytes joined;
    for (int r = 0; r < world.size(); ++r) {
      const bytes& input = all.emplace_back(input_of(call, i, r));
      joined.insert(joined.end(), input.begin(), input.end());
      if (call.kind == op_kind::all_gather_list)
        results.push_back(tensor_of(input, call.type, extents));
    }
    if (call.kind == op_kind::all_gather_tensor) {
      results.push_back(tensor_of(joined, call.type, with_rows(extents, extents[0] * size)));
    } else if (call.kind == op_kind::reduce_scatter_tensor) {
      const bytes whole = fold(call.type, call.op, all);
      const auto piece = std::span(whole).subspan(whole.size() / size * rank, whole.size() / size);
      results.push_back(tensor_of({piece.begin(), piece.end()}, call.type,
                                  with_rows(extents, extents[0] / size)));
    } else if (call.kind == op_kind::all_reduce_list ||
               (call.kind == op_kind::reduce_scatter_list && i == rank)) {
      results.push_back(tensor_of(fold(call.type, call.op, all), call.type, extents));
    }
  }
  return results;
}

/// It also makes the calls that these may be mistaken for.
asio::awaitable<error> make_call(communicator group, shaped_call call,
                                 const std::vector<tensor>& in, std::vector<tensor>& out) {
  const options opts{.op = call.op};
  pending<tensor> one;
  pending<std::vector<tensor>> many;
  if (call.kind == op_kind::all_gather_tensor) one = all_gather_tensor(group, in[0], opts, eager);
  if (call.kind == op_kind::all_gather_list) many = all_gather_list(group, in[0], opts, eager);
  if (call.kind == op_kind::reduce_scatter_tensor)
    one = reduce_scatter_tensor(group, in[0], opts, eager);
  if (call.kind == op_kind::reduce_scatter_list) one = reduce_scatter_list(group, in, opts, eager);
  if (call.kind == op_kind::all_reduce_list) many = all_reduce_list(group, in, opts, eager);
  if (call.kind == op_kind::broadcast_bundle)
    co_return co_await error_of(broadcast_bundle(group, bundle(), std::ssize(in) > 0 ? 1 : 0));
  if (call.kind == op_kind::all_reduce) {
    std::vector<int> plain(in[0].size());
    co_return co_await outcome_of(group.all_reduce(plain, plain));
  }
  error e;
  if (many) std::tie(e, out) = co_await many.wait(asio::as_tuple);
  if (one) std::tie(e, out.emplace_back()) = co_await one.wait(asio::as_tuple);
  EXPECT(!e || out.empty() || (one && out[0].empty()));
  co_return e;
}

std::vector<shaped_call> good_calls(int size) {
  using enum op_kind;
  const std::vector uneven{shape(2, 3), shape(), shape(0, 4), shape(9001),
                           shape(1),    shape(), shape(5, 1), shape(7)};
  std::vector<shape> pieces;
  while (std::ssize(pieces) < size) pieces.push_back(uneven[pieces.size() % uneven.size()]);
  return {
      {all_gather_tensor, {shape(2, 3, 2)}},
      {all_gather_tensor, {shape(0, 3)}},
      {all_gather_tensor, {shape(20001)}, dtype::int8},
      {all_gather_list, {shape(3, 1)}, dtype::int16},
      {all_gather_list, {shape()}, dtype::float64},
      {all_gather_list, {shape(2, 0)}},
      {reduce_scatter_tensor, {shape(2 * size, 3)}, dtype::float32},
      {reduce_scatter_tensor, {shape(size, 2001)}, dtype::int64, reduce_op::max},
      {reduce_scatter_tensor, {shape(0, 2)}},
      {reduce_scatter_list, pieces},
      {reduce_scatter_list, std::vector(pieces.size(), shape()), dtype::uint8, reduce_op::min},
      {all_reduce_list, uneven, dtype::float32},
      {all_reduce_list, {shape()}, dtype::int8, reduce_op::max},
      {all_reduce_list, {shape(3), shape(2, 2)}, dtype::complex128},
      {all_reduce_list, {shape(0)}},
      {all_reduce_list, {}},
  };
}

step expect_results(communicator world, shaped_call call) {
  const std::vector<tensor> in = inputs_of(world, call);
  std::vector<tensor> out;
  const error e = co_await make_call(world, call, in, out);
  const auto same = [&](const tensor& a, const tensor& b) { return holds(home_of(world), a, b); };
  EXPECT_IN(e.message(), !e);
  EXPECT_IN(to_string(call.kind), std::ranges::equal(out, results_of(world, call), same));
  for (std::size_t i = 0; i < in.size(); ++i)
    EXPECT(same(in[i], tensor_of(input_of(call, i, world.rank()), call.type, call.shapes[i])));
}

step shape_results(communicator world) {
  for (const shaped_call& call : good_calls(world.size())) co_await expect_results(world, call);

  const std::vector<int> a(3, 1);
  const std::array b{2};
  const pending<std::vector<tensor>> first = all_reduce_list(world, {a, b}, eager);
  co_await expect_usable(world);
  const std::vector<tensor> sums = co_await all_reduce_list(world, {b, a});
  EXPECT(sums.at(0).as<int>()[0] == 2 * world.size() && sums.at(1).as<int>()[2] == world.size());
  const std::vector<tensor> earlier = co_await first.wait();
  EXPECT(earlier.at(0).size() == 3 && earlier.at(1).as<int>()[0] == 2 * world.size());
}

struct faulty_call {
  shaped_call usual;
  shaped_call odd;  ///< The last rank's.
  errc code;
  std::vector<const char*> texts;
};

std::vector<faulty_call> faulty_calls(int size) {
  using enum op_kind;
  constexpr errc invalid = errc::invalid_argument;
  const shape wide(2, 3);
  const shape tall(3, 2);
  const std::vector each(static_cast<std::size_t>(size), wide);
  std::vector turned = each;
  turned.front() = tall;
  const shaped_call gathering{all_gather_tensor, {wide}};
  const shaped_call scattering{reduce_scatter_tensor, {shape(size, 2, 3)}};
  const shaped_call listing{reduce_scatter_list, each};
  const shaped_call fusing{all_reduce_list, {wide, shape(4)}};
  std::vector<faulty_call> calls{
      {gathering, {all_gather_tensor, {shape()}}, invalid, {"scalar"}},
      {scattering, {reduce_scatter_tensor, {shape()}}, invalid, {"scalar"}},
      {listing, {reduce_scatter_list, {}}, invalid, {}},
      {listing, {reduce_scatter_list, std::vector(each.size() + 1, wide)}, invalid, {}},
      {fusing, {all_reduce_list, fusing.shapes, dtype::float8_e5m2}, errc::unsupported, {"e5m2"}},
  };
  if (size == 1) return calls;
  const std::vector<faulty_call> more{
      {scattering, {reduce_scatter_tensor, {shape(size + 1, size)}}, invalid, {"divi"}},
      {gathering, {all_gather_tensor, {tall}}, errc::mismatch, {"[2, 3]", "[3, 2]"}},
      {gathering, {all_gather_tensor, {wide}, dtype::float32}, errc::mismatch, {"float32"}},
      {gathering, {all_gather_list, {wide}}, errc::mismatch, {"_tensor", "_list"}},
      {{all_gather_list, {shape()}}, {all_gather_list, {shape(1)}}, errc::mismatch, {"[1]"}},
      {{all_gather_list, {shape(0, 2)}}, {all_gather_list, {shape(0, 3)}}, errc::mismatch, {}},
      {scattering, {reduce_scatter_tensor, {shape(size, 3, 2)}}, errc::mismatch, {"3, 2]"}},
      {listing, {reduce_scatter_list, turned}, errc::mismatch, {"[2, 3]", "[3, 2]"}},
      {fusing, {all_reduce_list, {shape(4), wide}}, errc::mismatch, {"[2, 3]", "[4]"}},
      {fusing, {all_reduce_list, {}}, errc::mismatch, {}},
      {fusing,
       {all_reduce_list, fusing.shapes, dtype::int32, reduce_op::max},
       errc::mismatch,
       {"max"}},
      {fusing, {all_reduce, {shape(10)}}, errc::mismatch, {"all_reduce_list"}},
      {{broadcast_bundle, {}}, {all_reduce, {wide}}, errc::mismatch, {"broadcast_bundle"}},
      {{broadcast_bundle, {}}, {broadcast_bundle, {wide}}, errc::mismatch, {"root"}},
  };
  calls.insert(calls.end(), more.begin(), more.end());
  return calls;
}

SCENARIO(allocating_collectives_shape_results_and_compare_shapes) {
  co_await shape_results(world);
  const bool odd = world.rank() == last_rank(world);
  for (std::uint64_t id = 0; const faulty_call& fault : faulty_calls(world.size())) {
    const communicator lane = world.lane(id++);
    const shaped_call& call = odd ? fault.odd : fault.usual;
    const std::vector<tensor> in = inputs_of(world, call);
    std::vector<tensor> out;
    const error e = co_await make_call(lane, call, in, out);
    EXPECT_IN(fmt::format("in case {}: {}", id, e.message()), e == fault.code);
    for (const char* text : fault.texts) EXPECT_ERROR(e, fault.code, text);
    EXPECT_IN(e.message(), std::ranges::count(e.ranks(), last_rank(world)) == 1);
    const error next = co_await outcome_of(lane.barrier());
    EXPECT_IN(next.message(), fault.code == errc::mismatch ? next == errc::mismatch : !next);
    co_await world.barrier();
  }
  const std::vector mixed{tensor(dtype::int32, shape(1), home_of(world)),
                          tensor(odd ? dtype::float32 : dtype::int32, shape(1), home_of(world))};
  const error e = co_await error_of(all_reduce_list(world, mixed));
  EXPECT_ERROR(e, errc::invalid_argument, "float32");
  co_await expect_usable(world);
}

GPU_SCENARIO(allocating_collectives_refuse_what_nccl_cannot_reduce) {
  const auto ranks = static_cast<std::size_t>(world.size());
  const std::vector in(ranks, tensor(dtype::int16, shape(ranks), gpu_of(world)));
  const error fused = co_await error_of(all_reduce_list(world, in));
  EXPECT_ERROR(fused, errc::unsupported, "int16");
  const error listed = co_await error_of(reduce_scatter_list(world, in));
  EXPECT_ERROR(listed, errc::unsupported, "int16");
  const tensor masks(dtype::int32, shape(ranks), gpu_of(world));
  const error scattered =
      co_await error_of(reduce_scatter_tensor(world, masks, {.op = reduce_op::bit_or}));
  EXPECT_ERROR(scattered, errc::unsupported, "bit_or");
  co_await expect_gpus_usable(world);
}

}  // namespace
}  // namespace convene::test
