#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <convene/convene.hpp>

#include "support/loop.hpp"

namespace convene::test {

using Catch::Matchers::ContainsSubstring;

/// Where a handler stores the error and the result of its operation.
template <class Result>
struct awaited {
  auto handler() {
    return [this](error e, Result made) {
      failure = std::move(e);
      value = std::move(made);
    };
  }
  std::string message() const { return std::string(failure.value().message()); }

  std::optional<error> failure;
  Result value;
};

/// An acceptor, and the settings that lead to it.
struct with_a_door {
  void open(const config& settings) {
    door = acceptor(io.get_executor(), settings);
    where = settings;
    where.port = door.port();
  }

  template <class... Results>
  void wait_for(const awaited<Results>&... operations) {
    REQUIRE(run_until(io, [&] { return (operations.failure.has_value() && ...); }));
  }

  join_request next_request() {
    awaited<join_request> accepted;
    door.accept(accepted.handler());
    wait_for(accepted);
    REQUIRE(succeeded(accepted.failure));
    return std::move(accepted.value);
  }

  /// Returns the error of a lone join that nobody admits.
  error refusal_of(const config& settings, std::string_view note = {}, const options& opts = {}) {
    awaited<communicator> joined;
    join(io.get_executor(), settings, note, opts, joined.handler());
    wait_for(joined);
    return joined.failure.value();
  }

  asio::io_context io;
  acceptor door{io.get_executor(), config()};
  config where = [this] {
    config settings;
    settings.port = door.port();
    return settings;
  }();
};

inline void check_error(const error& e, errc code, const std::string& text) {
  CHECK_THAT(std::string(e.message()), ContainsSubstring(text));
  CHECK(e == code);
}

}  // namespace convene::test
