#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace convene::run {

struct options {
  int ranks = 0;
  std::uint16_t port = 0;  ///< 0: any free one.
  bool tag = false;
  bool pin = false;
  bool keep_going = false;
  std::chrono::milliseconds grace{};
  std::vector<std::string> command;
};

/// The options; or an exit status, once help or a complaint has been printed.
std::variant<options, int> parse_options(int argc, char** argv);

}  // namespace convene::run
