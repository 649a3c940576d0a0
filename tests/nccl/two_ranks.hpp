#pragma once

// For the scenarios that make a world of two ranks in this process, on the stand-in, and play both.

#include <convene/connect.hpp>

#include "nccl/api.hpp"
#include "nccl/device.hpp"

namespace convene::test {

// The suite's own world has cuda:0.
inline constexpr device first_gpu = device::cuda(1);
inline constexpr device second_gpu = device::cuda(2);

inline bool can_revoke() { return nccl::api::load("").revoke != nullptr; }

/// One operation on both ranks.
struct both {
  asio::awaitable<std::array<error, 2>> outcomes() const {
    const error first = co_await outcome_of(parts[0].wait());
    const error second = co_await outcome_of(parts[1].wait());
    co_return std::array{first, second};
  }

  step succeed() const {
    for (const error& e : co_await outcomes()) EXPECT_IN(e.message(), !e);
    for (const tensor& sum : data) EXPECT(value_of(sum) == 3);
  }

  step fail(std::string cause) const {
    for (const error& e : co_await outcomes()) {
      EXPECT_IN(fmt::format("after an abort, but got \"{}\"", e.message()),
                e.message().find(cause) != std::string_view::npos);
    }
  }

  std::array<tensor, 2> data{filled(1, first_gpu), filled(2, second_gpu)};
  std::array<pending<>, 2> parts;
};

using two_ranks = std::vector<communicator>;

inline both start_sum(const two_ranks& ranks, const options& opts = {}) {
  both sum;
  for (std::size_t r = 0; r < 2; ++r)
    sum.parts[r] = ranks[r].all_reduce(sum.data[r], sum.data[r], opts, eager);
  return sum;
}

inline step check_sum(two_ranks ranks) {
  const both sum = start_sum(ranks);
  co_await sum.succeed();
}

inline asio::awaitable<two_ranks> warm_pair(polling_kind polling = polling_kind::loop) {
  config settings = gpu_config(first_gpu.index());
  settings.cuda_polling = polling;
  const two_ranks ranks = local_world(co_await asio::this_coro::executor, 2, settings);
  co_await check_sum(ranks);
  co_return ranks;
}

/// Polls `holds`, and fails with `context` after 30 seconds or more.
template <class Condition>
step until(std::string_view context, Condition holds) {
  for (int tries = 0; !holds(); ++tries) {
    EXPECT_IN(context, tries < 30000);
    co_await pause(1ms);
  }
}

inline step until_counter(const char* name, device where, long value) {
  const std::string context = fmt::format("while {} is not {}", name, value);
  co_await until(context, [&] { return counter(name, where) == value; });
}

/// Starts a sum, and returns once its kernel is stalled on the second GPU.
inline asio::awaitable<both> start_held_sum(two_ranks ranks, options opts = {}) {
  const long kernels = counter("kernels", second_gpu);
  set_knob("hold_kernels", second_gpu, 1);
  both sum = start_sum(ranks, opts);
  co_await until_counter("kernels", second_gpu, kernels + 1);
  co_return sum;
}

/// Both ranks' groups from a split of `ranks`.
inline asio::awaitable<two_ranks> split_both(two_ranks ranks) {
  std::vector<pending<communicator>> parts;
  for (const communicator& rank : ranks) parts.push_back(rank.split(0, 0, eager));
  co_return co_await wait_all(parts);
}

}  // namespace convene::test
