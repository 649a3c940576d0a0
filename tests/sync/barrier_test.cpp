// The three barriers, one step at a time.

#include <catch2/generators/catch_generators.hpp>

#include "support/calls.hpp"
#include "support/memory.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using arriving = observed<std::size_t>;
using fetching = observed<std::string>;
using reducing = observed<tensor>;

template <class T>
std::vector<T> elements_of(const tensor& t) {
  return {t.as<T>().begin(), t.as<T>().end()};
}

TEST_CASE_METHOD(one_loop, "a barrier needs a sensible number of parties") {
  CHECK(code_thrown_by([&] { barrier(ex, 0); }) == errc::invalid_argument);
  CHECK(code_thrown_by([&] { keyed_barrier<int>(ex, -1); }) == errc::invalid_argument);
  CHECK(code_thrown_by([&] { reduce_barrier(ex, 4097); }) == errc::limit_exceeded);
  CHECK(keyed_barrier<int>(ex).parties() == 2);
}

TEST_CASE_METHOD(one_loop, "a barrier lets each round go together, numbered by arrival") {
  const int parties = GENERATE(1, 3, 200);
  const barrier b(ex, parties);
  // Newcomers come while earlier rounds have yet to drain.
  std::deque<arriving> calls(static_cast<std::size_t>(3 * parties));
  for (std::size_t i = 0; i + 1 < calls.size(); ++i) b.wait(calls[i].token());
  CHECK(calls[0].waits());
  settle();
  CHECK(b.waiting() == parties - 1);
  for (int i = 0; i < 3 * parties; ++i)
    CHECK(calls[static_cast<std::size_t>(i)].waits() == (i >= 2 * parties));
  b.wait(calls.back().token());
  CHECK(b.waiting() == 0);
  settle();
  for (std::size_t i = 0; i < calls.size(); ++i) {
    CHECK(calls[i].succeeded());
    CHECK(calls[i].value == i % static_cast<std::size_t>(parties));
  }
  CHECK(io.stopped());
}

TEST_CASE_METHOD(one_loop, "a cancelled party leaves at once, and no index repeats") {
  const barrier b(ex, 3);
  std::array<arriving, 4> calls;
  b.wait(calls[0].token());
  b.wait(calls[1].token());
  calls[0].cancel();
  b.wait(calls[2].token());  // The cancelled one has not resumed, and yet does not count.
  settle();
  CHECK(calls[0].failed(errc::cancelled));
  CHECK((calls[1].waits() && b.waiting() == 2 && !b.broken()));
  b.wait(calls[3].token());
  settle();
  for (std::size_t i = 1; i < calls.size(); ++i) CHECK(calls[i].value == i - 1);
}

TEST_CASE_METHOD(one_loop, "a party that times out leaves, and says who is missing") {
  const barrier b(ex, 3);
  arriving alone;
  b.wait({.timeout = 1ms}, alone.token());
  run_until_end_of(alone);
  CHECK(alone.message() == "barrier: timed out after 1 ms, with 1 of 3 parties");
  CHECK(b.waiting() == 0);

  const keyed_barrier<std::string> k(ex, 4);
  std::array<fetching, 2> calls;
  k.wait(7, 0, std::nullopt, calls[0].token());
  k.wait(7, 2, "hello", {.timeout = 1ms}, calls[1].token());
  run_until_end_of(calls[1]);
  CHECK(calls[1].message() ==
        "keyed_barrier, key 7: timed out after 1 ms, waiting for parties 1, 3");
  CHECK(calls[1].ranks() == std::vector{1, 3});
  CHECK(calls[0].waits());
  k.abort();
  settle();
  CHECK(calls[0].failed(errc::aborted));
}

TEST_CASE_METHOD(one_loop, "rounds of reductions end in any order, and each in its own way") {
  const reduce_barrier r(ex, 2);
  const std::array input{21};
  std::array<reducing, 5> first;
  std::array<reducing, 3> second;
  for (std::uint64_t key = 0; key < first.size(); ++key)
    r.wait(key, 0, input, {.timeout = key == 3 ? 1ms : forever}, first.at(key).token());
  r.wait(2, 0, input, second[2].token());
  for (const std::uint64_t key : {1U, 0U}) {
    CHECK(first.at(key).waits());
    r.wait(key, 1, input, second.at(key).token());
    settle();
    CHECK(elements_of<int>(first.at(key).value) == std::vector{42});
  }
  CHECK(first[2].message() == "reduce_barrier, key 2: party 0 came twice");
  CHECK(second[2].message() == first[2].message());
  run_until_end_of(first[3]);
  CHECK((first[3].failed(errc::timed_out) && first[3].ranks() == std::vector{1}));
  GENERATE(false, true) ? r.abort() : r.reset();
  settle();
  CHECK(first[4].failed(errc::aborted));
}

TEST_CASE_METHOD(one_loop, "abort fails present and future parties, and reset only present ones") {
  const barrier b(ex, 2);
  std::array<arriving, 5> calls;
  b.wait(calls[0].token());
  b.abort();
  CHECK((b.broken() && b.waiting() == 0));
  b.wait(calls[1].token());
  b.reset();
  CHECK_FALSE(b.broken());
  b.wait(calls[2].token());
  b.reset();
  b.wait(calls[3].token());
  b.wait(calls[4].token());
  settle();
  CHECK(calls[0].message() == "barrier: it was aborted");
  CHECK(calls[1].message() == "barrier: it was aborted");
  CHECK(calls[2].message() == "barrier: it was reset");
  for (std::size_t i = 0; i < calls.size(); ++i)
    CHECK((i < 3 ? calls[i].failed(errc::aborted) : calls[i].succeeded()));
}

TEST_CASE_METHOD(one_loop, "nothing that comes just after a round fills splits the outcome") {
  // So many that most have not resumed when it comes.
  std::deque<arriving> calls(500);
  const barrier b(ex, 500);
  for (arriving& call : calls) b.wait(call.token());
  arriving newcomer;
  b.wait(newcomer.token());
  const int what = GENERATE(0, 1, 2);
  if (what == 0) b.abort();
  if (what == 1) b.reset();
  if (what == 2) calls[498].cancel(), newcomer.cancel();
  settle();
  CHECK(std::ranges::all_of(calls, &arriving::succeeded));
  CHECK(newcomer.failed(what == 2 ? errc::cancelled : errc::aborted));
}

TEST_CASE_METHOD(one_loop, "every party gets the payload, wherever it comes in the round") {
  const keyed_barrier<std::string> k(ex, 3);
  for (int provider = 0; provider < 3; ++provider) {
    // An empty payload is a payload, and the key is used again at once.
    const std::string payload(static_cast<std::size_t>(40 * provider), 'x');
    std::array<fetching, 3> calls;
    for (int party = 0; party < 3; ++party) {
      CHECK(calls[0].waits());
      k.wait(1, party, party == provider ? std::optional(payload) : std::nullopt,
             calls.at(static_cast<std::size_t>(party)).token());
      settle();
    }
    for (const fetching& call : calls) CHECK((call.succeeded() && call.value == payload));
  }
}

TEST_CASE_METHOD(one_loop, "many rounds are open at once, and end in any order") {
  constexpr std::size_t rounds = 100'000;
  const keyed_barrier<std::size_t> k(ex);
  std::size_t right = 0;
  const auto arrive = [&](std::size_t key, int party, std::optional<std::size_t> payload) {
    k.wait(key, party, payload,
           [&right, key](const error& e, std::size_t got) { right += !e && got == key ? 1U : 0U; });
  };
  for (std::size_t key = 0; key < rounds; ++key) arrive(key, 0, key);
  CHECK(std::cmp_equal(k.waiting(), rounds));
  for (std::size_t key = rounds; key-- > 0;) arrive(key, 1, std::nullopt);
  settle();
  CHECK(right == 2 * rounds);
}

TEST_CASE_METHOD(one_loop, "a round with no payload fails for all") {
  const keyed_barrier<std::string> k(ex);
  std::array<fetching, 3> calls;
  k.wait(1, 0, "cancelled", calls[2].token());
  calls[2].cancel();
  k.wait(1, 0, std::nullopt, calls[0].token());
  k.wait(1, 1, std::nullopt, calls[1].token());
  settle();
  CHECK(calls[0].message() == "keyed_barrier, key 1: no party brought a payload");
  CHECK((calls[0].failed(errc::mismatch) && calls[1].failed(errc::mismatch)));
}

TEST_CASE_METHOD(one_loop, "a spoiled round fails all its parties, the late ones too") {
  const keyed_barrier<std::string> k(ex, 3);
  const bool twice = GENERATE(false, true);
  std::array<fetching, 4> spoiled;
  k.wait(1, 0, "a", spoiled[0].token());
  k.wait(1, 1, twice ? std::nullopt : std::optional<std::string>("b"), spoiled[1].token());
  if (twice) k.wait(1, 1, std::nullopt, spoiled[3].token());
  settle();
  const std::string message = spoiled[0].message();
  CHECK(message == std::string("keyed_barrier, key 1: ") +
                       (twice ? "party 1 came twice" : "parties 0 and 1 both brought a payload"));
  CHECK(spoiled[0].failed(twice ? errc::invalid_argument : errc::mismatch));
  CHECK(spoiled[1].message() == message);
  if (twice) CHECK(spoiled[3].message() == message);

  // The others go on to the next round, which the late party must not mistake for its own.
  std::array<fetching, 3> next;
  k.wait(1, 0, "c", next[0].token());
  k.wait(1, 1, std::nullopt, next[1].token());
  k.wait(1, 2, std::nullopt, spoiled[2].token());
  settle();
  CHECK(spoiled[2].message() == message);
  CHECK(next[0].waits());
  k.wait(1, 2, std::nullopt, next[2].token());
  settle();
  for (const fetching& call : next) CHECK(call.value == "c");
}

TEST_CASE_METHOD(one_loop, "reset forgets the errors that were kept for late parties") {
  const keyed_barrier<std::string> k(ex);
  std::array<fetching, 4> calls;
  k.wait(1, 0, "a", calls[0].token());
  k.wait(1, 0, "a", calls[1].token());
  k.reset();
  k.wait(1, 1, "b", calls[2].token());
  k.wait(1, 0, std::nullopt, calls[3].token());
  settle();
  CHECK(calls[3].value == "b");
}

TEST_CASE_METHOD(one_loop, "a party that does not exist fails alone") {
  const keyed_barrier<std::string> k(ex);
  std::array<fetching, 3> calls;
  k.wait(1, 0, "a", calls[0].token());
  k.wait(1, GENERATE(-1, 2), std::nullopt, calls[2].token());
  k.wait(1, 1, std::nullopt, calls[1].token());
  settle();
  CHECK(calls[2].failed(errc::invalid_argument));
  CHECK(calls[1].value == "a");
}

TEST_CASE_METHOD(one_loop, "a payload that cannot be copied is an error") {
  struct throws_on_copy {
    throws_on_copy() = default;
    throws_on_copy(throws_on_copy&&) = default;
    throws_on_copy(const throws_on_copy& /*other*/) { throw std::length_error("too big"); }
    throws_on_copy& operator=(throws_on_copy&&) = default;
  };
  observed<throws_on_copy> call;
  keyed_barrier<throws_on_copy>(ex, 1).wait(0, 0, throws_on_copy(), call.token());
  settle();
  CHECK(call.message() == "keyed_barrier: copying the payload threw: too big");
}

/// Party `p` comes with `inputs[p]`, from the last to the first.
void reduce_backwards(one_loop& loop, const std::vector<bytes>& inputs, dtype type, reduce_op op) {
  const std::vector<bytes> before(inputs.begin(), inputs.end());
  const bytes expected = fold(type, op, inputs);
  const shape extents(1, expected.size() / size_of(type));
  const reduce_barrier r(loop.ex, static_cast<int>(inputs.size()));
  std::deque<reducing> calls(inputs.size());
  for (std::size_t p = inputs.size(); p-- > 0;)
    r.wait(5, static_cast<int>(p), {inputs[p].data(), type, extents}, op, calls[p].token());
  loop.settle();
  for (const reducing& call : calls) {
    REQUIRE(call.succeeded());
    CHECK((call.value.dtype() == type && call.value.shape() == extents));
    CHECK(call.value.data() == calls[0].value.data());  // It is reduced once.
  }
  const auto* result = static_cast<const std::byte*>(calls[0].value.data());
  CHECK((bytes(result, result + expected.size()) == expected));
  CHECK((inputs == before));
}

TEST_CASE_METHOD(one_loop, "every dtype and reduction is the fold in party order") {
  for (const dtype type : reducible_dtypes) {
    for (const reduce_op op : reductions) {
      if (!has_reduction(type, op)) continue;
      CAPTURE(to_string(type), to_string(op));
      const auto generate = is_float(type) ? rough_floats : orderless_elements;
      // One reduction of each dtype takes several slices.
      const std::size_t count =
          op == (is_indexed(type) ? reduce_op::max : reduce_op::sum) ? 70001 : 33;
      std::vector<bytes> inputs;
      while (inputs.size() < 4) inputs.push_back(generate(type, count, inputs.size()));
      reduce_backwards(*this, inputs, type, op);
    }
  }
}

TEST_CASE_METHOD(one_loop, "scalars, empty tensors and large integers are reduced") {
  const reduce_barrier r(ex, 2);
  const std::array<std::int64_t, 2> values{(1LL << 60) + 1, (1LL << 60) + 5};
  std::array<reducing, 4> calls;
  for (std::size_t p = 0; p < 2; ++p) {
    const auto party = static_cast<int>(p);
    r.wait(1, party, {&values[p], dtype::int64, shape()}, {.op = reduce_op::average},
           calls[p].token());
    r.wait(2, party, {}, calls[2 + p].token());
  }
  settle();
  CHECK(calls[0].value.shape() == shape());
  CHECK(elements_of<std::int64_t>(calls[0].value).at(0) == (1LL << 60) + 3);
  CHECK((calls[2].succeeded() && calls[2].value.empty()));
}

TEST_CASE_METHOD(one_loop, "inputs that differ or cannot be reduced fail every party") {
  const std::array<float, 6> data{};
  const const_tensor_view usual(data.data(), dtype::float32, shape(2, 3));
  struct odd_one {
    const_tensor_view input;
    reduce_op op;
    errc code;
    std::string text;
  };
  const std::string but = "party 0 brought float32 [2, 3] for sum, but party 1 brought ";
  using enum reduce_op;
  using enum errc;
  const std::vector<odd_one> cases{
      {{data.data(), dtype::float32, shape(3, 2)}, sum, mismatch, but + "float32 [3, 2] for sum"},
      {{data.data(), dtype::int32, shape(2, 3)}, sum, mismatch, but + "int32 [2, 3] for sum"},
      {usual, max, mismatch, but + "float32 [2, 3] for max"},
      {usual, static_cast<reduce_op>(8), invalid_argument, "party 1, the reduction is 8"},
      {{nullptr, dtype::float32, shape(2, 3)}, sum, invalid_argument, "at a null pointer"},
      {{data.data(), dtype::float8_e8m0, shape(2, 3)}, sum, unsupported, "e8m0 cannot be reduced"},
      {usual, bit_or, unsupported, "float32 cannot be reduced with bit_or"},
      {{data.data(), dtype::float32, shape(2, 3), device::cuda(0)}, sum, unsupported, "cuda:0"}};
  const reduce_barrier r(ex, 3);
  for (const odd_one& odd : cases) {
    for (const auto order : {std::array{0, 1, 2}, std::array{1, 0, 2}}) {
      std::array<reducing, 3> calls;
      for (const int p : order) {
        r.wait(1, p, p == 1 ? odd.input : usual, p == 1 ? odd.op : sum,
               calls.at(static_cast<std::size_t>(p)).token());
        settle();
      }
      for (const reducing& call : calls) {
        CAPTURE(call.message(), odd.text);
        CHECK((call.failed(odd.code) && call.message().find(odd.text) != std::string::npos));
      }
    }
  }
}

#ifndef CONVENE_SANITIZED  // A sanitizer would end the process instead.
TEST_CASE_METHOD(one_loop, "a result that there is no memory for fails every party") {
  const std::uint8_t byte = 0;
  const reduce_barrier r(ex, 2);
  std::array<reducing, 2> calls;
  for (const int p : {0, 1}) {
    r.wait(1, p, {&byte, dtype::uint8, shape(std::size_t{1} << 55U)}, reduce_op::sum,
           calls.at(static_cast<std::size_t>(p)).token());
  }
  settle();
  CHECK((calls[0].failed(errc::limit_exceeded) && calls[1].failed(errc::limit_exceeded)));
}
#endif

/// No time slice of the poller is long enough for this, however fast the machine.
struct with_long_reduction : one_loop {
  with_long_reduction() {
    r.wait(1, 0, *ones, reduce_op::sum, calls[0].token());
    started = r.wait(1, 1, *ones, reduce_op::sum, eager);
  }

  const reduce_barrier r{ex, 2};
  std::optional<std::vector<int>> ones{std::in_place, 8 << 20, 1};
  std::array<reducing, 3> calls;
  pending<tensor> started;
};

TEST_CASE_METHOD(with_long_reduction, "a reduction holds neither the lock nor the loop") {
  const std::array small{21};
  r.wait(1, 0, small, reduce_op::sum, calls[1].token());
  r.wait(1, 1, small, reduce_op::sum, calls[2].token());
  run_until_end_of(calls[2]);
  CHECK(elements_of<int>(calls[2].value) == std::vector{42});
  r.abort();  // Too late for a round that is full.
  int slices = 0;
  for (; calls[0].waits(); ++slices) io.run_one();
  CHECK(slices > 4);
  CHECK((elements_of<int>(calls[0].value) == std::vector(ones->size(), 2)));
  settle();
}

TEST_CASE_METHOD(with_long_reduction, "a party that leaves during the reduction fails the round") {
  io.run_one();
  const bool first = GENERATE(false, true);
  if (first) calls[0].cancel(asio::cancellation_type::total);  // It cannot be honoured.
  io.run_one();
  first ? calls[0].cancel() : static_cast<void>(started = {});
  ones.reset();  // For AddressSanitizer to watch.
  settle();
  CHECK(calls[0].message() == std::string("reduce_barrier, key 1: party ") + (first ? "0" : "1") +
                                  " left during the reduction: cancelled");
  CHECK(calls[0].value.empty());
  CHECK(io.stopped());
}

}  // namespace
}  // namespace convene::test
