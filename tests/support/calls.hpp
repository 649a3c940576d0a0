#pragma once

#include <deque>
#include <optional>
#include <string>

#include <catch2/catch_test_macros.hpp>

#include <convene/convene.hpp>

namespace convene::test {

using namespace std::chrono_literals;

/// A call that the test starts, cancels and looks at between runs of the loop.
template <class Result = std::monostate>
struct observed {
  struct handler {
    using cancellation_slot_type = asio::cancellation_slot;
    asio::cancellation_slot get_cancellation_slot() const noexcept { return self->signal.slot(); }

    void operator()(error e, Result result = {}) const {
      CHECK_FALSE(self->outcome);
      self->outcome = std::move(e);
      self->value = std::move(result);
    }

    observed* self;
  };

  handler token() { return {this}; }
  void cancel(asio::cancellation_type type = asio::cancellation_type::terminal) {
    signal.emit(type);
  }

  bool waits() const { return !outcome; }
  bool succeeded() const { return outcome && !*outcome; }
  bool failed(errc code) const { return outcome && *outcome == code; }
  std::string message() const { return outcome ? std::string(outcome->message()) : "(waiting)"; }
  std::vector<int> ranks() const { return {outcome->ranks().begin(), outcome->ranks().end()}; }

  asio::cancellation_signal signal;
  std::optional<error> outcome;
  Result value{};
};

struct one_loop {
  /// Runs all that can run without time passing.
  void settle() {
    io.restart();
    io.poll();
  }

  template <class Result>
  void run_until_end_of(const observed<Result>& call) {
    io.restart();
    while (call.waits()) REQUIRE(io.run_one_for(60s) > 0);
  }

  /// Runs a coroutine, and the loop until it has no work.
  void run(asio::awaitable<void> body) {
    auto done = asio::co_spawn(io, std::move(body), asio::use_future);
    io.restart();
    io.run();
    done.get();
  }

  asio::io_context io;
  asio::any_io_executor ex = io.get_executor();
};

/// The code of the `exception` that `action` throws.
template <class Action>
std::error_code code_thrown_by(Action action) {
  try {
    action();
  } catch (const exception& e) {
    return e.code();
  }
  return {};
}

}  // namespace convene::test
