#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace convene::run {

struct options {
  bool check = false;  ///< `--check`, which excludes every other option.
  int ranks = 0;       ///< How many ranks run on this node.
  int nodes = 1;
  int node = 0;
  std::string host = "127.0.0.1";
  std::uint16_t port = 0;  ///< 0 means any free port, which only a one-node job can use.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(10);
  bool tag = false;
  bool pin = false;
  bool keep_going = false;
  std::chrono::milliseconds grace = std::chrono::seconds(5);
  std::vector<std::string> command;
};

/// Returns the options, or an exit status if it has printed help or an error.
std::variant<options, int> parse_options(int argc, char** argv);

}  // namespace convene::run
