#pragma once

#include <future>

#include <asio/io_context.hpp>

namespace convene::bench {

/// Runs `io` until it has no more work, and returns the value of `result`, which that work sets.
template <class T>
T run_for_result(asio::io_context& io, std::future<T> result) {
  io.restart();
  io.run();
  return result.get();
}

}  // namespace convene::bench
