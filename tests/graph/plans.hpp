#pragma once

#include <algorithm>

#include <asio/detached.hpp>
#include <catch2/catch_test_macros.hpp>

#include <convene/plan.hpp>

#include "support/filling.hpp"
#include "support/loop.hpp"

namespace convene::test {

inline tensor scalar(int value, std::size_t copies = 1) {
  tensor made(dtype::int32, shape(copies));
  fill_with(made.as<int>(), value);
  return made;
}

inline int number_in(const tensor& t) { return t.as<int>()[0]; }
inline tensor same(const tensor& in) { return in; }
inline tensor add_one(const tensor& in) { return scalar(number_in(in) + 1); }

inline bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// One task.
template <class Where, class Function>
graph relay(Where where, Function function) {
  graph g;
  g.output(g.task(where, std::move(function), g.input()));
  return g;
}

/// What an execution has yielded, if it has.
struct call_result {
  auto handler() {
    return [this](const error& e, std::vector<tensor> got) {
      failure = e;
      outputs = std::move(got);
    };
  }

  bool is(int value) const { return succeeded(failure) && number_in(outputs.at(0)) == value; }
  bool is(errc code, std::string_view text = {}) const {
    UNSCOPED_INFO((failure ? failure->message() : "it has not ended"));
    return failure == code && has(failure->message(), text) && outputs.empty();
  }

  std::optional<error> failure;
  std::vector<tensor> outputs;
};

/// In-process ranks on one loop, of which the first drives.
struct ranks {
  explicit ranks(int size, const config& settings = {})
      : world(local_world(io.get_executor(), size, settings)), served(world.size()) {}

  /// Runs all that can run now.
  void settle() {
    io.restart();
    io.poll();
  }

  template <class Condition>
  void run_until(const Condition& done) {
    if (!test::run_until(io, done)) FAIL("the loop has nothing more to do");
  }

  /// Whether the loop runs out of work.
  bool drains() {
    io.restart();
    io.run_for(10s);
    return io.stopped();
  }

  std::vector<error> compile_all(const std::vector<graph>& graphs,
                                 const std::vector<int>& drivers) {
    std::vector<error> outcomes(world.size());
    std::size_t left = world.size();
    plans.resize(world.size());
    for (std::size_t i = 0; i < world.size(); ++i) {
      compile(world[i], graphs[i], drivers.empty() ? 0 : drivers[i],
              [&, i](const error& e, const plan& made) {
                outcomes[i] = e;
                plans[i] = made;
                --left;
              });
    }
    run_until([&] { return left == 0; });
    return outcomes;
  }

  void expect_rejection(const std::vector<graph>& graphs, errc code, std::string_view text,
                        const std::vector<int>& drivers = {}) {
    for (const error& e : compile_all(graphs, drivers)) {
      CAPTURE(e.message());
      CHECK((e == code && has(e.message(), text)));
    }
  }

  /// Compiles, and has the others serve.
  void start(const std::vector<graph>& graphs) {
    for (const error& e : compile_all(graphs, {})) REQUIRE(e.message().empty());
    for (std::size_t i = 1; i < world.size(); ++i) plans[i].serve(store_in(served[i] = {}));
  }
  void start(const graph& g) { start(std::vector(world.size(), g)); }

  call_result execute(const tensor& input, const options& opts = {}) {
    call_result a;
    plans[0].execute(input, opts, a.handler());
    run_until([&] { return a.failure.has_value(); });
    return a;
  }
  call_result execute(int value, const options& opts = {}) { return execute(scalar(value), opts); }

  int value_for(int input) {
    const call_result a = execute(input);
    REQUIRE(a.failure->message().empty());
    return number_in(a.outputs.at(0));
  }

  asio::io_context io;
  std::vector<communicator> world;
  std::vector<plan> plans;
  std::vector<std::optional<error>> served;
};

}  // namespace convene::test
