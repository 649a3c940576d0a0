#include "core/strand.hpp"

#include <atomic>
#include <thread>
#include <vector>

#include <asio/dispatch.hpp>
#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <catch2/catch_test_macros.hpp>

namespace convene::core {
namespace {

TEST_CASE("an erased strand runs one handler at a time, in order") {
  asio::io_context io;
  const asio::any_io_executor strand = make_erased_strand(io.get_executor());
  int next = 0;
  for (int i = 0; i < 10000; ++i) asio::post(strand, [&next, i] { next += next == i ? 1 : 0; });
  {
    const std::jthread other([&io] { io.run(); });
    io.run();
  }
  CHECK(next == 10000);
}

TEST_CASE("an erased strand keeps the properties that are asked of it") {
  asio::io_context io;
  const asio::any_io_executor strand = make_erased_strand(io.get_executor());
  CHECK(&asio::query(strand, asio::execution::context) == &io);
  CHECK(strand != make_erased_strand(io.get_executor()));

  auto work = asio::make_work_guard(strand);
  std::vector<int> order;
  asio::post(strand, [&] {
    asio::post(strand, [&order] { order.push_back(3); });
    asio::dispatch(strand, [&order] { order.push_back(1); });
    order.push_back(2);
  });
  io.poll();
  CHECK(order == std::vector{1, 2, 3});
  CHECK(!io.stopped());
  work.reset();
  CHECK(io.stopped());
}

/// Only ThreadSanitizer can fail this.
TEST_CASE("two threads may drop the last copies of an erased strand") {
  asio::io_context io;
  asio::any_io_executor strand = make_erased_strand(io.get_executor());
  std::atomic<bool> is_dropped = false;  // Relaxed, so that only the count orders the threads.
  const std::jthread other([copy = strand, &is_dropped]() mutable {
    copy = nullptr;
    is_dropped.store(true, std::memory_order_relaxed);
  });
  while (!is_dropped.load(std::memory_order_relaxed)) std::this_thread::yield();
  strand = nullptr;
}

}  // namespace
}  // namespace convene::core
