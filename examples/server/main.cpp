// A tensor-parallel inference server. Start with engine.cpp, which has the collectives.
//
//   convene-run -n 4 server
//   curl localhost:8080/embed -d '{"text": "hello"}'

#include <csignal>
#include <iostream>

#include <convene/convene.hpp>

#include "engine.hpp"
#include "listener.hpp"
#include "options.hpp"

namespace server {
namespace {

asio::awaitable<void> serve_http(engine& group, const options& settings) {
  using namespace asio::experimental::awaitable_operators;
  listener front(co_await asio::this_coro::executor, group, settings);
  std::cout << "listening on http://" << front.endpoint() << '\n' << std::flush;
  co_await (group.lead() || front.accept());
  co_await front.drain();
}

asio::awaitable<bool> rank_main(engine& group, const options& settings) {
  bool ok = true;
  try {
    co_await group.start();
    if (group.leads()) {
      co_await serve_http(group, settings);
    } else {
      co_await group.follow();
    }
  } catch (const std::exception& e) {
    std::cerr << std::string(e.what()) + '\n';
    ok = false;
  }
  co_await group.close();
  co_return ok && !group.failure();
}

int run(const options& settings) {
  asio::io_context io;
  auto world = asio::co_spawn(io, enter_world(settings), asio::use_future);
  io.run();
  io.restart();

  asio::signal_set signals(io, SIGINT, SIGTERM);
  engine group(world.get(), settings);
  signals.async_wait([&](std::error_code cancelled, int) {
    if (!cancelled) group.ask_to_stop();
  });
  int status = 1;
  asio::co_spawn(io, rank_main(group, settings), [&](std::exception_ptr, bool ok) {
    status = ok ? 0 : 1;
    signals.cancel();
  });
  io.run();

  // Another rank's signal may have drained the group before this rank's own arrives.
  sigset_t late;
  sigemptyset(&late);
  sigaddset(&late, SIGINT);
  sigaddset(&late, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &late, nullptr);
  return status;
}

}  // namespace
}  // namespace server

int main(int argc, char** argv) try {
  const auto parsed = server::parse_options(argc, argv);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  return server::run(std::get<server::options>(parsed));
} catch (const std::exception& e) {
  std::cerr << std::string(e.what()) + '\n';
  return 1;
}
