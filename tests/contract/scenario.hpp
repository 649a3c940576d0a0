#pragma once

// The contract suite: what every link, algorithm and backend must do. A scenario is one rank's
// part, and gets a group of its own, of any size. Ranks may be processes or threads, so a failed
// expectation throws rather than use a test framework.

#include <chrono>
#include <map>
#include <stdexcept>
#include <string>

#include <asio/as_tuple.hpp>
#include <asio/awaitable.hpp>
#include <asio/co_spawn.hpp>
#include <asio/steady_timer.hpp>
#include <fmt/format.h>

#include <convene/communicator.hpp>
#include <convene/pending.hpp>

#include "support/oracle.hpp"

namespace convene::test {

using namespace std::chrono_literals;

using step = asio::awaitable<void>;

/// Where a scenario's tensors are.
enum class placement {
  either,    ///< On the host; with a GPU, `nccl/staging.cpp` moves them there.
  host,      ///< On the host, even with a GPU: NCCL has other rules.
  gpu,       ///< The scenario places them itself, and needs a GPU.
  stand_in,  ///< As `gpu`, but it needs the stand-in for CUDA, and one rank.
};

struct scenario {
  step (*run)(communicator world);
  bool by_default;
  placement tensors;
};

/// Whether the present scenario's tensors are being moved to a GPU.
inline bool staging_on_gpu = false;

/// Whether the engine may make progress while a scenario's own code is running.
inline bool runs_on_several_threads = false;

inline std::map<std::string, scenario>& scenarios() {
  static std::map<std::string, scenario> all;
  return all;
}

#define CONVENE_SCENARIO(name, by_default, where)                                      \
  step name(communicator world);                                                       \
  const bool name##_added =                                                            \
      scenarios().emplace(#name, scenario{name, by_default, placement::where}).second; \
  step name([[maybe_unused]] communicator world)

#define SCENARIO(name) CONVENE_SCENARIO(name, true, either)
#define HOST_SCENARIO(name) CONVENE_SCENARIO(name, true, host)
#define GPU_SCENARIO(name) CONVENE_SCENARIO(name, true, gpu)
#define STAND_IN_SCENARIO(name) CONVENE_SCENARIO(name, true, stand_in)

/// Runs only when it is named: it is slow, or needs ranks that are processes.
#define NAMED_SCENARIO(name) CONVENE_SCENARIO(name, false, either)
#define NAMED_GPU_SCENARIO(name) CONVENE_SCENARIO(name, false, gpu)

inline void expect(bool holds, const char* file, int line, std::string_view what,
                   std::string_view context = {}) {
  if (!holds)
    throw std::logic_error(fmt::format("{}:{}: expected {} {}", file, line, what, context));
}

#define EXPECT(condition) expect(static_cast<bool>(condition), __FILE__, __LINE__, #condition)
#define EXPECT_IN(context, condition) \
  expect(static_cast<bool>(condition), __FILE__, __LINE__, #condition, context)

/// Expects `e` to have this code, and `text` in its message.
#define EXPECT_ERROR(e, code, text)                                                               \
  expect((e) == (code) && (e).message().find(text) != std::string_view::npos, __FILE__, __LINE__, \
         fmt::format("{} with \"{}\", but got:", #code, text), (e).message())

/// Awaits an operation, and returns its error instead of throwing it.
template <class Operation>
asio::awaitable<error> outcome_of(Operation operation) {
  auto [e] = co_await std::move(operation)(asio::as_tuple);
  co_return e;
}

inline step pause(std::chrono::nanoseconds delay) {
  asio::steady_timer timer(co_await asio::this_coro::executor, delay);
  co_await timer.async_wait();
}

/// Runs the steps concurrently, and throws the first exception once all have ended.
inline step together(std::vector<step> steps) {
  const auto executor = co_await asio::this_coro::executor;
  asio::steady_timer done(executor, 1h);
  std::size_t running = steps.size();
  std::exception_ptr first;
  for (step& s : steps) {
    asio::co_spawn(executor, std::move(s), [&](const std::exception_ptr& thrown) {
      if (!first) first = thrown;
      if (--running == 0) done.cancel();
    });
  }
  if (running > 0) co_await done.async_wait(asio::as_tuple);
  if (first) std::rethrow_exception(first);
}

inline bool names_only(const error& e, int rank) {
  return e.ranks().size() == 1 && e.ranks()[0] == rank;
}

inline tensor_view view_of(bytes& data, dtype type) {
  return {data.data(), type, shape(data.size() / size_of(type))};
}

inline int next_rank(const communicator& world) { return (world.rank() + 1) % world.size(); }
inline int previous_rank(const communicator& world) {
  return (world.rank() + world.size() - 1) % world.size();
}

/// A one-sided barrier: on `rank`, it returns only when every other rank has called it.
inline step report_to(communicator group, int rank) {
  if (group.rank() != rank) co_await outcome_of(group.send({}, rank));
  for (int peer = 0; group.rank() == rank && peer < group.size(); ++peer) {
    if (peer != rank) co_await group.recv({}, peer);
  }
}

/// Returns every rank's `value`, in rank order.
inline asio::awaitable<std::vector<int>> collect(communicator world, int value) {
  const std::array own{value};
  std::vector<int> all(static_cast<std::size_t>(world.size()));
  co_await world.all_gather(own, all);
  co_return all;
}

/// Checks with an all-reduce that the communicator still works.
inline step expect_usable(communicator world) {
  std::array value{world.rank() + 1};
  co_await world.all_reduce(value, value);
  EXPECT(value[0] == world.size() * (world.size() + 1) / 2);
}

}  // namespace convene::test
