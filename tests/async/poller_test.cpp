#include "async/poller.hpp"

#include <asio/io_context.hpp>
#include <catch2/catch_test_macros.hpp>

namespace convene::test {
namespace {

/// Its first step throws.
struct faulty_poller final : async::poller {
  explicit faulty_poller(asio::io_context& io) : poller(io.get_executor()) {}
  using poller::attach;

  bool poll() override {
    if (--steps == 1) throw std::bad_alloc();
    return true;
  }
  void tick(core::time_point /*now*/) override {}
  bool busy() const override { return steps > 0; }
  core::time_point next_deadline() const override { return core::never; }
  bool prepare_to_sleep(core::time_point /*now*/) override { return true; }
  void wake() override {}
  void stop() override {}
  void fail(const error& cause) noexcept override { failure = cause; }

  int steps = 0;
  error failure;
};

TEST_CASE("an exception from a step fails the poller, and does not leave run()") {
  asio::io_context io;
  const auto poller = std::make_shared<faulty_poller>(io);
  poller->attach();
  poller->submit([&] { poller->steps = 2; });
  io.run();
  CHECK(poller->failure == errc::limit_exceeded);
  CHECK(poller->steps <= 0);
}

}  // namespace
}  // namespace convene::test
