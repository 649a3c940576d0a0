#include "comm/call_log.hpp"

#include <random>

#include <catch2/catch_test_macros.hpp>

namespace convene::comm {
namespace {

using detail::op_args;
using detail::op_kind;
using program = std::vector<std::vector<op_args>>;

op_args call_of(op_kind kind, std::size_t count, int peer = 0) {
  static float data;
  const tensor_view view(&data, dtype::float32, shape(count));
  return {kind, view, view, peer, {}};
}

/// Returns the first difference, and checks that the digests see one just if there is one.
error compare(const program& calls) {
  const auto size = static_cast<int>(calls.size());
  std::vector<call_log> logs(calls.size());
  std::vector<call_log::digest> digests;
  std::vector<std::span<const logged_call>> spans;
  for (int rank = 0; call_log & log : logs) {
    for (const op_args& call : calls[static_cast<std::size_t>(rank)]) log.add(call, rank);
    digests.push_back(log.summarise(rank++, size));
    spans.push_back(log.calls());
  }
  error found = first_difference(spans, "call");
  REQUIRE(call_log::match(digests) == !found);
  return found;
}

program random_program(std::mt19937& dice) {
  program calls(2 + dice() % 4);
  for (std::size_t steps = 1 + dice() % 30; steps > 0; --steps) {
    const std::size_t count = 1 + dice() % 3;
    const std::size_t from = dice() % calls.size();
    const std::size_t to = dice() % calls.size();
    if (dice() % 3 == 0) {
      for (auto& own : calls) own.push_back(call_of(op_kind::reduce, count, static_cast<int>(to)));
    } else {
      calls[from].push_back(call_of(op_kind::send, count, static_cast<int>(to)));
      calls[to].push_back(call_of(op_kind::recv, count, static_cast<int>(from)));
    }
  }
  return calls;
}

TEST_CASE("Logs match until one call is changed, added or removed", "[call_log]") {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    CAPTURE(seed);
    std::mt19937 dice(seed);
    program calls = random_program(dice);
    REQUIRE(!compare(calls));
    std::vector<op_args>& own = calls[dice() % calls.size()];
    if (own.empty()) continue;
    const auto chosen = own.begin() + static_cast<long>(dice() % own.size());
    const op_args call = *chosen;  // NOLINT(performance-*): `own` is changed below
    const auto size = static_cast<int>(calls.size());
    if (seed % 4 == 0) own.erase(chosen);
    if (seed % 4 == 1) own.insert(chosen, call);
    if (seed % 4 == 2) *chosen = call_of(call.kind, 9, call.peer);
    if (seed % 4 == 3) chosen->peer = (call.peer + 1) % size;
    REQUIRE(compare(calls) == errc::mismatch);
  }
}

TEST_CASE("A mismatch names the first call that differs", "[call_log]") {
  const op_args sum = call_of(op_kind::all_reduce, 8);
  const op_args other = call_of(op_kind::all_reduce, 9);
  CHECK(compare({{sum, sum, sum}, {sum, sum, other}, {sum, other, sum}}).message() ==
        "call 2 of rank 0 is all_reduce(sum) of 8 float32, but call 2 of rank 2 is "
        "all_reduce(sum) of 9 float32");
  CHECK(compare({{sum}, {sum, sum}}).message() ==
        "rank 0 has no call 2, but call 2 of rank 1 is all_reduce(sum) of 8 float32");
  const op_args send = call_of(op_kind::send, 4, 1);
  const op_args recv = call_of(op_kind::recv, 4, 0);
  CHECK(compare({{send, sum}, {sum, recv}}).message() ==
        "call 1 of rank 0 sends 4 float32 to rank 1, but rank 1 has no receive for it");
  CHECK(compare({{send, call_of(op_kind::send, 5, 1)}, {call_of(op_kind::recv, 5, 0), recv}})
            .message() ==
        "call 1 of rank 0 sends 4 float32 to rank 1, but call 1 of rank 1 receives 5 float32 from "
        "rank 0");
}

}  // namespace
}  // namespace convene::comm
