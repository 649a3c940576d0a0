// Probes of the CONVENE_ environment variables that a program would read.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ostream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/config.hpp>

#include "../variables.hpp"
#include "bootstrap/addresses.hpp"
#include "bootstrap/environment.hpp"
#include "core/environment.hpp"
#include "link/socket_driver.hpp"
#include "net/tls.hpp"
#include "probes.hpp"

namespace convene::run::probes {
namespace {

// A test compares this with the library's sources.
constexpr std::array known_variables{
    "CONVENE_ALGORITHM",   "CONVENE_ATTEMPT",      "CONVENE_CONNECT_TIMEOUT",
    "CONVENE_CUDART",      "CONVENE_CUDA_POLLING", "CONVENE_FLIGHT_RECORDER",
    "CONVENE_INTERFACE",   "CONVENE_IO",           "CONVENE_JOB",
    "CONVENE_LINK",        "CONVENE_LIVENESS",     "CONVENE_LOG",
    "CONVENE_NCCL",        "CONVENE_QUORUM",       "CONVENE_SECRET",
    "CONVENE_SECRET_FILE", "CONVENE_SECURITY",     "CONVENE_SINGLE_COPY",
    "CONVENE_SPIN",        "CONVENE_TIMEOUT",      "CONVENE_TRACE"};

variables own_variables() {
  variables own = current_variables();
  std::erase_if(own, [](const auto& variable) {
    return !variable.first.starts_with("CONVENE_") || !core::read_text(variable.first.c_str());
  });
  std::ranges::sort(own);
  return own;
}

bool is_known(std::string_view name) {
  return std::ranges::find(known_variables, name) != known_variables.end();
}

/// The library's error about the current environment, or an empty string if there is none.
std::string complaint_about_environment() try {
  const config read = config::from_environment();
  if (!read.network_interface.empty()) bootstrap::interface_address(read.network_interface, false);
  if (read.io == io_kind::uring) link::make_uring_driver(1);
  return {};
} catch (const exception& e) {
  return fmt::format("{}{}\n", e.code() == errc::unsupported ? "CONVENE_IO is uring, but " : "",
                     e.what());
}

/// Does a TLS handshake in memory. Throws if OpenSSL's configuration prevents it.
void shake_hands_by_tls() {
  const std::string key(32, 'k');
  net::tls_session client(net::tls_session::role::client, key);
  net::tls_session server(net::tls_session::role::server, key);
  const auto step = [](net::tls_session& from, net::tls_session& to) {
    from.handshake();
    std::ostream(&to.input()) << &from.output();
  };
  step(client, server);
  step(server, client);
  step(client, server);
  if (!server.handshake()) throw std::runtime_error("a TLS handshake did not end");
}

}  // namespace

std::string security() {
  const security_kind kind = bootstrap::read_security();
  const bool has_secret = !bootstrap::read_secret().empty();
  const std::string_view keyword = bootstrap::keyword_of(kind);
  if (kind == security_kind::none)
    return fmt::format("{}: anybody who reaches the port can join, and nothing is encrypted",
                       keyword);
  if (!has_secret) {
    return fmt::format(
        "{}, with no secret: only this user's processes on this host can join. For several hosts, "
        "set CONVENE_SECRET or CONVENE_SECRET_FILE",
        keyword);
  }
  if (kind == security_kind::encrypt) shake_hands_by_tls();
  return fmt::format(
      "{}: whoever has the secret in {} can join, and traffic between hosts {}", keyword,
      core::read_text("CONVENE_SECRET_FILE").value_or("CONVENE_SECRET"),
      kind == security_kind::encrypt ? "goes by TLS 1.3, except NCCL's" : "is in the clear");
}

// The library reports only the first bad variable, so each variable is checked on its own.
std::string settings() {
  const variables own = own_variables();
  for (const auto& variable : own) unsetenv(variable.first.c_str());
  std::string complaints = complaint_about_environment();
  std::string text;
  if (const config launched = complaints.empty() ? config::from_environment() : config();
      launched.size > 1) {
    text = fmt::format("a launcher has made this rank {} of {}\n", launched.rank, launched.size);
  }
  for (const auto& [name, value] : own) {
    clearenv();
    setenv(name.c_str(), value.c_str(), 1);
    complaints += complaint_about_environment();
    if (is_known(name))
      text += name == "CONVENE_SECRET" ? name + " is set\n" : fmt::format("{}={}\n", name, value);
  }
  if (!complaints.empty()) throw std::runtime_error(complaints);
  return text.empty() ? "the defaults" : text;
}

std::string unknown_settings() {
  std::vector<std::string> unknown;
  for (const auto& variable : own_variables()) {
    if (!is_known(variable.first)) unknown.push_back(variable.first);
  }
  if (unknown.empty()) return "no unknown CONVENE_ variable is set";
  core::raise(errc::invalid_argument, "unknown: {}\nknown: {}", fmt::join(unknown, ", "),
              fmt::join(known_variables, ", "));
}

}  // namespace convene::run::probes
