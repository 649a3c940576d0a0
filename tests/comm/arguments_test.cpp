#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <convene/barrier_backend.hpp>

#include "support/loop.hpp"

namespace convene::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using counts = std::vector<std::size_t>;

struct arguments : two_ranks {
  std::span<float> at(std::size_t offset, std::size_t size) {
    return std::span(memory).subspan(offset, size);
  }

  /// The other rank never calls, so a call that is not rejected at once times out.
  void rejects(decltype(communicator().barrier()) operation, const std::string& text,
               errc code = errc::invalid_argument) {
    std::optional<error> outcome;
    std::move(operation)(store_in(outcome));
    CHECK_FALSE(outcome);
    io.restart();
    io.run_for(10s);
    const error e = outcome.value_or(error());
    CHECK(e == code);
    CHECK_THAT(std::string(e.message()), ContainsSubstring(text));
    CHECK(memory == before);
  }

  const communicator& rank1 = world[1];
  const std::vector<float> before{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  std::vector<float> memory = before;
};

TEST_CASE_METHOD(arguments, "wrong sizes are rejected with their numbers") {
  rejects(rank1.all_reduce(at(0, 3), at(8, 4)),
          "all_reduce: on rank 1, the input has 3 elements, but the output has 4");
  rejects(rank1.reduce(at(0, 3), {}, 1), "the input has 3 elements, but the output has 0");
  rejects(rank1.all_gather(at(0, 3), at(8, 7)),
          "the output has 7 elements, but needs 2 ranks times the input's 3");
  rejects(rank1.gather(at(0, 3), at(8, 3), 1),
          "the output has 3 elements, but needs 2 ranks times the input's 3");
  rejects(rank1.reduce_scatter(at(0, 5), at(8, 2)),
          "the input has 5 elements, but needs 2 ranks times the output's 2");
  rejects(rank1.scatter({}, at(8, 2), 1),
          "the input has 0 elements, but needs 2 ranks times the output's 2");
  rejects(rank1.all_to_all(at(0, 3), at(8, 3)), "3 elements cannot be divided among 2 ranks");
}

TEST_CASE_METHOD(arguments, "wrong counts are rejected with their numbers") {
  rejects(rank1.all_gather_v(at(0, 2), at(8, 3), counts{3}),
          "counts has 1 entries, but there are 2 ranks");
  rejects(rank1.all_gather_v(at(0, 2), at(8, 3), counts{2, 2}),
          "counts add up to 4, but the output has 3");
  rejects(rank1.all_gather_v(at(0, 2), at(8, 3), counts{2, 1}),
          "counts[1] is 1, but the input has 2");
  rejects(rank1.all_gather_v(at(0, 4), at(8, 3), counts{SIZE_MAX, 4}),
          "counts add up to over 2^64");
  rejects(rank1.all_to_all_v(at(0, 2), at(8, 3), counts{2, 1}, counts{2, 1}),
          "send_counts add up to 3, but the input has 2");
  rejects(rank1.all_to_all_v(at(0, 2), at(8, 3), counts{1, 1}, counts{1, 1}),
          "recv_counts add up to 2, but the output has 3");
  rejects(rank1.all_to_all_v(at(0, 2), at(8, 3), counts{1, 1}, counts{1, 2}),
          "rank 1 sends itself 1 elements, but expects 2");
}

TEST_CASE_METHOD(arguments, "wrong roots and peers are rejected") {
  rejects(rank1.broadcast(at(0, 1), 2),
          "broadcast: on rank 1, the root is 2, but the ranks are 0 to 1");
  rejects(rank1.reduce(at(0, 1), at(1, 1), -1), "the root is -1");
  rejects(rank1.gather(at(0, 1), at(1, 2), 7), "the root is 7");
  rejects(rank1.scatter(at(0, 2), at(2, 1), 7), "the root is 7");
  rejects(rank1.send(at(0, 1), 2), "the peer is 2");
  rejects(rank1.recv(at(0, 1), -1), "the peer is -1");
}

TEST_CASE_METHOD(arguments, "wrong dtypes, devices and pointers are rejected") {
  const tensor_view integers(&memory[8], dtype::int32, shape(2));
  rejects(rank1.all_reduce(at(0, 2), integers), "the input is float32, but the output is int32");
  rejects(rank1.broadcast(tensor_view(memory.data(), std::bit_cast<dtype>(99), shape(1)), 0),
          "dtype is 99");
  rejects(rank1.all_reduce(at(0, 2), at(0, 2), {.op = std::bit_cast<reduce_op>(9)}),
          "the reduction is 9");
  rejects(rank1.recv(tensor_view(nullptr, dtype::int8, shape(5)), 0),
          "5 elements at a null pointer");
  rejects(rank1.send(tensor_view(memory.data(), dtype::int8, shape(1), device::cuda(1)), 0),
          "on cuda:1", errc::unsupported);
}

TEST_CASE_METHOD(arguments, "any overlap but the in-place one is rejected") {
  rejects(rank1.all_reduce(at(1, 4), at(0, 4)),
          "the input (16 bytes) overlaps the output (16 bytes), at an offset of 4 bytes; in place, "
          "the offset is 0");
  rejects(rank1.reduce(at(0, 4), at(3, 4), 1), "at an offset of -12 bytes");
  rejects(rank1.all_gather(at(0, 2), at(0, 4)),
          "at an offset of 0 bytes; in place, the offset is 8");
  rejects(rank1.gather(at(1, 2), at(0, 4), 1), "in place, the offset is 8");
  rejects(rank1.all_gather_v(at(0, 1), at(0, 4), counts{3, 1}), "in place, the offset is 12");
  rejects(rank1.reduce_scatter(at(0, 4), at(0, 2)), "in place, the offset is -8");
  rejects(rank1.scatter(at(0, 4), at(3, 2), 1), "in place, the offset is -8");
  rejects(rank1.all_to_all(at(0, 4), at(0, 4)), "it cannot be done in place");
  rejects(rank1.all_to_all_v(at(0, 2), at(1, 2), counts{1, 1}, counts{1, 1}),
          "it cannot be done in place");
}

TEST_CASE("bad settings are rejected") {
  asio::io_context io;
  CHECK_THROWS_WITH(local_world(io.get_executor(), 0),
                    "local_world: the size is 0, but a group has 1 to 1024 ranks");
  CHECK_THROWS_WITH(local_world(io.get_executor(), 1025), ContainsSubstring("the size is 1025"));

  const auto complaint = [&](auto change) {
    config settings;
    change(settings);
    std::string message;
    connect(io.get_executor(), settings,
            [&](const error& e, const communicator&) { message = e.message(); });
    CHECK(message.empty());
    io.restart();
    io.run();
    return message;
  };
  CHECK(complaint([](config& c) { c.rank = 1; }) ==
        "connect: the rank is 1, but the ranks are 0 to 0");
  CHECK_THAT(complaint([](config& c) { c.size = 2; }), ContainsSubstring("MASTER_PORT"));
  CHECK_THAT(complaint([](config& c) { c.timeout = -1s; }),
             ContainsSubstring("timeout is -1000 ms"));
  CHECK_THAT(complaint([](config& c) { c.cuda_device = -1; }),
             ContainsSubstring("cuda_device is -1"));
  const auto both = [&io](config& c) {
    c.cuda_device = 0;
    c.backend = std::make_shared<barrier_backend>(io.get_executor());
  };
  CHECK_THAT(complaint(both), ContainsSubstring("cuda_device and backend are both set"));
}

}  // namespace
}  // namespace convene::test
