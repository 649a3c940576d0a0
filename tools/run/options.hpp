#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace convene::run {

struct options {
  bool check = false;  ///< If set, nothing else is.
  int ranks = 0;       ///< On this node.
  int nodes = 1;
  int node = 0;
  std::string host = "127.0.0.1";
  std::uint16_t port = 0;  ///< 0: any free one, which only a single node can have.
  std::chrono::milliseconds join_timeout{};
  bool tag = false;
  bool pin = false;
  bool keep_going = false;
  std::chrono::milliseconds grace{};
  std::vector<std::string> command;
};

/// The options; or an exit status, once help or a complaint has been printed.
std::variant<options, int> parse_options(int argc, char** argv);

}  // namespace convene::run
