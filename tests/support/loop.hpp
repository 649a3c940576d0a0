#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include <asio/io_context.hpp>

#include <convene/connect.hpp>

namespace convene::test {

using namespace std::chrono_literals;

/// Two in-process ranks on one loop.
struct two_ranks {
  void run() {
    io.restart();
    io.run();
  }

  asio::io_context io;
  std::vector<communicator> world = local_world(io.get_executor(), 2);
};

/// Restarts `io` and runs it until `done()`. Returns false if it runs out of work first, or stalls.
template <class Condition>
[[nodiscard]] bool run_until(asio::io_context& io, const Condition& done) {
  for (io.restart(); !done();) {
    if (io.run_one_for(10s) == 0) return false;
  }
  return true;
}

/// A handler that stores its error in `outcome`.
inline auto store_in(std::optional<error>& outcome) {
  return [&outcome](error e) { outcome = std::move(e); };
}

inline bool succeeded(const std::optional<error>& outcome) { return outcome && !*outcome; }

/// The number of entries in a folder, such as "/proc/self/fd".
inline std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace convene::test
