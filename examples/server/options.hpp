// The command line.

#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "model.hpp"

namespace server {

/// The most that `max_requests` may be.
inline constexpr std::size_t most_requests = 4096;

struct options {
  std::string address = "127.0.0.1";
  std::uint16_t port = 8080;
  model::settings model;
  std::size_t threads = 2;
  bool shrink = false;
  std::uint16_t join_port = 0;  ///< Where rank 0 takes new ranks in; 0 if it takes none.
  std::string join;             ///< For a new rank: rank 0's host and `join_port`.

  std::size_t max_body = 8192;
  std::size_t max_connections = 512;
  std::size_t max_requests = 128;
  std::chrono::nanoseconds idle_timeout = std::chrono::seconds(30);
  std::chrono::nanoseconds request_timeout = std::chrono::seconds(30);
  std::chrono::nanoseconds drain_timeout = std::chrono::seconds(3);  // convene-run allows 5.
};

/// Returns an exit status instead, once it has printed the help or a mistake.
std::variant<options, int> parse_options(int argc, char** argv);

}  // namespace server
