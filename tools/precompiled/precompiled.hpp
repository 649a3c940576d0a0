#pragma once

// What most translation units include from other projects. Nothing of convene's belongs here: an
// edit to it would rebuild everything, and clang-tidy would not see its macros.

// Asio would include <termios.h>, whose macro B0 is a variable's name in Highway.
#define ASIO_DISABLE_SERIAL_PORT

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <span>
#include <sstream>
#include <thread>
#include <unordered_map>
#include <variant>

#include <asio.hpp>
#include <asio/experimental/awaitable_operators.hpp>
#include <asio/experimental/parallel_group.hpp>
#include <fmt/format.h>

namespace precompiled {

/// Nothing calls this. It names the templates of Asio that most units use, so that the precompiled
/// header holds their instantiations, which take longer to make than the headers take to parse.
inline asio::awaitable<void> instantiate(asio::io_context& io, asio::awaitable<void> (*task)()) {
  const asio::any_io_executor executor = io.get_executor();
  [[maybe_unused]] const std::array<asio::any_io_executor, 3> others{
      asio::make_strand(io), asio::make_strand(executor), asio::system_executor()};
  asio::co_spawn(io, task(), asio::detached);
  asio::co_spawn(executor, task(), asio::detached);
  co_await asio::co_spawn(executor, task());
  co_await asio::post(asio::deferred);

  asio::steady_timer timer(executor);
  co_await timer.async_wait();
  co_await timer.async_wait(asio::as_tuple);

  using namespace asio::experimental::awaitable_operators;
  co_await (task() || task());
}

}  // namespace precompiled
