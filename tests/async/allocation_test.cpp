// Each allocation of a poller's own fails in turn.

#include <fcntl.h>
#include <sys/eventfd.h>

#include <asio/io_context.hpp>
#include <catch2/catch_test_macros.hpp>

#include "async/progress_loop.hpp"
#include "core/descriptor.hpp"
#include "support/shortage.hpp"

namespace convene::test {
namespace {

struct watching_loop final : async::progress_loop {
  explicit watching_loop(const asio::any_io_executor& executor) : progress_loop(executor) {}
  void fail(const error& /*cause*/) noexcept override {}

  using progress_loop::sleeper;
};

TEST_CASE("a descriptor stays open if there is no memory to watch it", "[async]") {
  for (long k = 0; true; ++k) {
    CAPTURE(k);
    asio::io_context io;
    const core::descriptor event(eventfd(0, EFD_CLOEXEC), "cannot create an eventfd");
    watching_loop loop(io.get_executor());
    bool has_thrown = false;
    memory = {.successes = k, .failures = 1};
    try {
      loop.sleeper.watch(event.get());
    } catch (const std::bad_alloc&) {
      has_thrown = true;
    }
    const bool struck = std::exchange(memory, {}).has_struck;
    REQUIRE(has_thrown == struck);
    REQUIRE(fcntl(event.get(), F_GETFD) >= 0);
    if (!struck) break;
  }
}

}  // namespace
}  // namespace convene::test
