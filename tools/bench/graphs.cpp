#include "graphs.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "comparison.hpp"
#include "harness.hpp"

namespace convene::bench {
namespace {

using namespace std::chrono_literals;

/// The last three are numbers of executions.
struct effort {
  std::size_t rounds;
  std::size_t round_trips;
  std::size_t pipelined;
  std::size_t endurance;
};

constexpr effort full_effort{
    .rounds = 15, .round_trips = 2000, .pipelined = 200, .endurance = 1'000'000};
constexpr effort quick_effort{.rounds = 1, .round_trips = 20, .pipelined = 12, .endurance = 1000};

constexpr auto stage_time = 1ms;

// Every graph here gives its input back. That holds the execution's number at both ends, and each
// other element's index.

std::size_t stamp_of(const tensor& t) { return t.as<std::uint64_t>().front(); }

void set_stamp(const tensor& t, std::size_t execution) {
  const std::span elements = t.as<std::uint64_t>();
  elements.front() = elements.back() = execution;
}

tensor make_input(std::size_t bytes) {
  tensor input(dtype::uint64, bytes / sizeof(std::uint64_t));
  const std::span elements = input.as<std::uint64_t>();
  std::iota(elements.begin(), elements.end(), std::uint64_t{0});
  return input;
}

/// A check of the output's ends only, which is cheap enough to be timed with the execution.
bool has_ends_of(const tensor& input, const std::vector<tensor>& outputs) {
  return !outputs.empty() && std::ranges::all_of(outputs, [&](const tensor& t) {
    return t.shape() == input.shape() && stamp_of(t) == stamp_of(input) &&
           t.as<std::uint64_t>().back() == stamp_of(input);
  });
}

// In a run with faults, one execution in a hundred fails, and another is cancelled.
bool is_to_fail(std::size_t execution) { return execution % 100 == 37; }
bool is_to_be_cancelled(std::size_t execution) { return execution % 100 == 71; }

tensor echo(const tensor& t) { return t; }

asio::awaitable<tensor> echo_in_coroutine(tensor t) { co_return t; }

asio::awaitable<tensor> echo_after_timer(tensor t) {
  asio::steady_timer timer(co_await asio::this_coro::executor, stage_time);
  co_await timer.async_wait();
  co_return t;
}

/// A fixed amount of work. Watching the clock would hide whatever else had the core meanwhile.
[[gnu::noinline]] void churn(std::size_t steps) {
  std::uint64_t state = steps;
  for (std::size_t i = 0; i < steps; ++i) state = state * state + 1;
  [[maybe_unused]] const volatile std::uint64_t kept = state;
}

double churn_steps_per_stage() {
  constexpr std::size_t steps = 200'000;
  double least = 1;
  for (int i = 0; i < 20; ++i) {
    const auto start = clock::now();
    churn(steps);
    least = std::min(least, seconds_since(start));
  }
  return steps * std::chrono::duration<double>(stage_time).count() / least;
}

double resident_kibibytes() {
  double total = 0;
  double resident = 0;
  if (!(std::ifstream("/proc/self/statm") >> total >> resident))
    throw std::runtime_error("cannot read /proc/self/statm");
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1024;
}

using plain_task = std::function<tensor(const tensor&)>;

/// The input goes through `task` on each of `ranks` in turn.
template <class Task>
graph chain_of(std::initializer_list<int> ranks, const Task& task,
               const asio::any_io_executor& executor = {}) {
  graph g;
  node value = g.input();
  for (const int rank : ranks) value = g.task({rank, executor}, task, value);
  g.output(value);
  return g;
}

/// The input goes through `task` on both ranks, and the two results through an all-reduce.
graph reduction_of(const plain_task& task) {
  graph g;
  const node input = g.input();
  g.output(g.all_reduce({g.task(0, task, input), g.task(1, task, input)}, {.op = reduce_op::max}));
  return g;
}

/// How rank 0 drives a plan.
struct load {
  std::size_t executions;
  std::size_t bytes = 8;
  bool overlapped = false;
  bool with_faults = false;
};

/// Both ranks take the same measurements, and end up with the same figures.
class graph_figures {
 public:
  graph_figures(communicator world, effort size, bool json)
      : world_(std::move(world)), size_(size), json_(json) {}

  asio::awaitable<void> round_trip(std::string label, graph g, std::string_view target = {}) {
    const trial measured = [&] { return time(g, {size_.round_trips}); };
    const trial plain = [this] { return time_ping_pong(); };
    const comparison result = co_await compare_in_turns(size_.rounds, measured, plain);
    round_trips_.push_back(comparison_row(label, result, target, json_));
  }

  /// `stage` is the task of `g`, or empty if that is `echo_after_timer`.
  asio::awaitable<void> pipeline(std::string label, graph g, std::size_t bytes, plain_task stage) {
    const load work{.executions = size_.pipelined, .bytes = bytes, .overlapped = true};
    const trial measured = [&] { return time(g, work); };
    const trial ideal = [&] { return time_alone(stage); };
    const comparison result = co_await compare_in_turns(size_.rounds, measured, ideal);
    pipelines_.push_back(comparison_row(label, result, "1.11, which is 90% of the ideal", json_));
  }

  /// The tasks themselves read the memory, since rank 1 does nothing else.
  asio::awaitable<void> endure(std::string label, bool with_faults) {
    const std::size_t executions = size_.endurance / (with_faults ? 4 : 1);  // They take longer.
    const load work{.executions = executions, .overlapped = true, .with_faults = with_faults};
    const int rank = world_.rank();
    std::array<double, 2> growth{};
    double& own = growth.at(static_cast<std::size_t>(rank));
    const plain_task gauge = [&](const tensor& t) {
      const std::size_t execution = stamp_of(t);
      if (execution == executions / 10) own -= resident_kibibytes();
      if (execution == executions - 1) own += resident_kibibytes();
      if (with_faults && rank == 1 && is_to_fail(execution)) throw std::runtime_error("as planned");
      return t;
    };
    resident_kibibytes();  // Its first call takes memory of its own.
    const graph g = with_faults ? reduction_of(gauge) : chain_of({0, 1}, gauge);
    const double seconds = co_await time(g, work);
    co_await world_.all_reduce(growth, growth);
    const auto layout =
        fmt::runtime(json_ ? R"("{}": {{"executions": {}, "time_us": {}, "growth_kib": [{}, {}]}})"
                           : "{:<44} {:>10} {:>10.2f} {:>6} {:>6} {:>6}  flat");
    memory_.push_back(
        fmt::format(layout, label, executions, 1e6 * seconds, growth[0], growth[1], ""));
  }

  /// Prints the figures, and returns the exit status.
  asio::awaitable<int> finish() {
    const std::span wrong(&wrong_, 1);
    co_await world_.all_reduce(wrong, wrong);
    if (world_.rank() == 0) print();
    co_return wrong_ == 0 ? 0 : 1;
  }

 private:
  // These return the seconds for one execution, or for what stands in its place.

  /// Each round has a plan of its own, since closing that is what ends `serve`.
  asio::awaitable<double> time(const graph& g, load work) {
    const convene::plan compiled = co_await compile(world_, g, 0);
    double seconds = 0;
    if (world_.rank() == 0) {
      seconds = co_await drive(compiled, work);
      co_await compiled.close();
    } else {
      co_await compiled.serve();
    }
    co_return co_await on_slower_rank(seconds / static_cast<double>(work.executions));
  }

  asio::awaitable<double> drive(const convene::plan& compiled, load work) {
    const std::size_t window = work.overlapped ? graph::default_in_flight : 1;
    std::vector<tensor> inputs(window);
    for (tensor& input : inputs) input = make_input(work.bytes);
    std::vector<pending<std::vector<tensor>>> running(window);

    // One window is untimed, so that all of it can be checked, and the plan has touched its memory.
    for (std::size_t i = 0; i < window; ++i) {
      set_stamp(inputs[i], 0);
      running[i] = compiled.execute(inputs[i], eager);
    }
    for (auto& execution : running) {
      for (const tensor& t : co_await execution.wait())
        expect(std::ranges::equal(t.as<std::uint64_t>(), inputs[0].as<std::uint64_t>()));
      execution = {};
    }

    const auto start = clock::now();
    for (std::size_t i = 0; i < work.executions + window; ++i) {
      const tensor& input = inputs[i % window];
      auto& execution = running[i % window];
      if (execution) {
        const auto [e, outputs] = co_await execution.wait(asio::as_tuple);
        const bool must_fail = work.with_faults && is_to_fail(stamp_of(input));
        if (e && !must_fail) throw exception(e);
        expect(must_fail ? e == errc::invalid_argument : has_ends_of(input, outputs));
      }
      if (i >= work.executions) continue;
      if (work.with_faults && is_to_be_cancelled(i)) {
        // A task may go on reading the input of a cancelled execution, so it is not used again.
        const tensor unshared = make_input(work.bytes);
        set_stamp(unshared, i);
        execution = compiled.execute(unshared, eager);
        execution = {};
        continue;
      }
      set_stamp(input, i);
      if (work.overlapped) {
        execution = compiled.execute(input, eager);
      } else {
        const std::vector<tensor> outputs = co_await compiled.execute(input);
        expect(has_ends_of(input, outputs));
      }
    }
    co_return seconds_since(start);
  }

  asio::awaitable<double> time_ping_pong() {
    const int peer = 1 - world_.rank();
    std::array<std::uint64_t, 1> sent{};
    std::array<std::uint64_t, 1> received{};
    co_await world_.barrier();
    const auto start = clock::now();
    for (; sent[0] < size_.round_trips; ++sent[0]) {
      if (peer == 1) co_await world_.send(sent, peer);
      co_await world_.recv(received, peer);
      if (peer == 0) co_await world_.send(received, peer);
      expect(received == sent);
    }
    const double seconds = seconds_since(start) / static_cast<double>(size_.round_trips);
    co_return co_await on_slower_rank(seconds);
  }

  /// Times `stage` without a graph, on both ranks at once, as in the pipeline.
  asio::awaitable<double> time_alone(const plain_task& stage) {
    const tensor nothing;
    co_await world_.barrier();
    const auto start = clock::now();
    for (std::size_t i = 0; i < size_.pipelined; ++i) {
      if (stage) {
        stage(nothing);
      } else {
        co_await echo_after_timer(nothing);
      }
    }
    const double seconds = seconds_since(start) / static_cast<double>(size_.pipelined);
    co_return co_await on_slower_rank(seconds);
  }

  asio::awaitable<double> on_slower_rank(double seconds) {
    const std::span one(&seconds, 1);
    co_await world_.all_reduce(one, one, {.op = reduce_op::max});
    co_return seconds;
  }

  void expect(bool right) { wrong_ += right ? 0U : 1U; }

  void print() const {
    if (json_) {
      fmt::print(
          R"({{"link": "{}", "wrong": {}, "round_trips": {{{}}}, "pipelines": {{{}}}, "memory": {{{}}}}})"
          "\n",
          world_.transport(1), wrong_, fmt::join(round_trips_, ", "), fmt::join(pipelines_, ", "),
          fmt::join(memory_, ", "));
      return;
    }
    fmt::print(
        "Over {}, with {} wrong results. Times are microseconds for one execution. A ratio is a "
        "time over\nthat of plain sends, or of one stage alone: the median, the best and the worst "
        "of {} rounds.\n\n",
        world_.transport(1), wrong_, size_.rounds);
    fmt::print("{}\n{}\n\n", comparison_heading("Round trips of 8 B, one at a time", "plain"),
               fmt::join(round_trips_, "\n"));
    fmt::print("{}\n{}\n\n", comparison_heading("Pipelines with a stage on each rank", "alone"),
               fmt::join(pipelines_, "\n"));
    fmt::print("{:<44} {:>10} {:>10} {:>6} {:>6} {:>6}  target\n{}\n",
               "KiB of resident growth after the first 10%", "executions", "time", "rank 0",
               "rank 1", "", fmt::join(memory_, "\n"));
  }

  communicator world_;
  effort size_;
  bool json_;
  std::vector<std::string> round_trips_;
  std::vector<std::string> pipelines_;
  std::vector<std::string> memory_;
  std::uint64_t wrong_ = 0;
};

asio::awaitable<void> measure_round_trips(asio::any_io_executor worker, graph_figures& figures) {
  const plain_task task = echo;
  const std::array<std::pair<const char*, graph>, 4> cases{{
      {"a task on rank 1", chain_of({1}, task)},
      {"a coroutine on rank 1", chain_of({1}, &echo_in_coroutine)},
      {"a task on rank 1's compute thread", chain_of({1}, task, worker)},
      {"a task on each rank, and an all_reduce", reduction_of(task)},
  }};
  std::string_view target = "a time of 10 over shm, a ratio of 5 over TCP";
  for (const auto& [label, g] : cases) {
    co_await figures.round_trip(label, g, target);
    target = {};
  }
}

asio::awaitable<void> measure_pipelines(communicator world, asio::any_io_executor worker,
                                        graph_figures& figures) {
  std::array steps{churn_steps_per_stage()};
  co_await world.all_reduce(steps, steps, {.op = reduce_op::max});
  const plain_task busy = [count = static_cast<std::size_t>(steps[0])](const tensor& t) {
    churn(count);
    return t;
  };
  const graph on_loop = chain_of({0, 1}, busy);
  const graph on_thread = chain_of({0, 1}, busy, worker);
  constexpr std::size_t mebibyte = std::size_t{1} << 20;
  co_await figures.pipeline("8 B, computing on the loop", on_loop, 8, busy);
  co_await figures.pipeline("8 B, computing on a thread", on_thread, 8, busy);
  co_await figures.pipeline("1 MiB, computing on the loop", on_loop, mebibyte, busy);
  co_await figures.pipeline("1 MiB, computing on a thread", on_thread, mebibyte, busy);

  // A pinned rank shares its core with its compute thread, so only a stage that needs no CPU, like
  // one on an accelerator, can overlap with the copying.
  const graph waiting = chain_of({0, 1}, &echo_after_timer);
  co_await figures.pipeline("2 MiB, waiting on a timer", waiting, 2 * mebibyte, nullptr);
}

asio::awaitable<int> measure_all_graphs(asio::any_io_executor worker, bool json, effort size) {
  const auto world =
      co_await connect(co_await asio::this_coro::executor, config::from_environment());
  if (world.size() != 2) throw std::invalid_argument("--graphs needs two ranks");
  graph_figures figures(world, size, json);
  // These come first, or a leak could hide in the memory that large tensors have left free.
  co_await figures.endure("a task on each rank", false);
  co_await figures.endure("an all_reduce too; 1% fail, 1% are cancelled", true);
  co_await measure_round_trips(worker, figures);
  co_await measure_pipelines(world, worker, figures);
  const int status = co_await figures.finish();
  co_await world.close();
  co_return status;
}

}  // namespace

int measure_graphs(bool json, bool quick) {
  asio::io_context io;
  asio::thread_pool pool(1);
  auto all = measure_all_graphs(pool.get_executor(), json, quick ? quick_effort : full_effort);
  return run_for_result(io, asio::co_spawn(io, std::move(all), asio::use_future));
}

}  // namespace convene::bench
