// The smallest whole program. Run it with: convene-run -n 4 ./hello

#include <cstdio>
#include <vector>

#include <convene/convene.hpp>

asio::awaitable<void> rank_main() {
  auto world = co_await convene::connect(co_await asio::this_coro::executor,
                                         convene::config::from_environment());
  std::vector<float> grad(1 << 20, static_cast<float>(world.rank()));
  co_await world.all_reduce(grad, grad, {.op = convene::reduce_op::average});
  std::printf("rank %d of %d: the average is %g\n", world.rank(), world.size(), grad[0]);
  co_await world.close();
}

int main() try {
  asio::io_context io;
  auto done = asio::co_spawn(io, rank_main(), asio::use_future);
  io.run();
  done.get();
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
