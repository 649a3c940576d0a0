#include "core/poller.hpp"

#include <asio/io_context.hpp>
#include <catch2/catch_test_macros.hpp>

namespace convene::test {
namespace {

/// Its first step throws.
struct faulty_poller final : core::poller {
  explicit faulty_poller(asio::io_context& io) : poller(io.get_executor()) {}
  using poller::attach;

  bool poll() override {
    if (--steps == 1) throw std::bad_alloc();
    return true;
  }
  void tick(core::time_point /*now*/) override {}
  bool busy() const override { return steps > 0; }
  core::time_point next_deadline() const override { return core::never; }
  bool prepare_to_sleep() override { return true; }
  void wake() override {}
  void stop() override {}

  int steps = 0;
};

TEST_CASE("a poller goes on after an exception from a step") {
  asio::io_context io;
  const auto poller = std::make_shared<faulty_poller>(io);
  poller->attach(false);
  poller->submit([&] { poller->steps = 2; });
  CHECK_THROWS_AS(io.run(), std::bad_alloc);
  io.run();
  CHECK(poller->steps <= 0);
}

}  // namespace
}  // namespace convene::test
