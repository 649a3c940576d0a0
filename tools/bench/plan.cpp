#include "plan.hpp"

#include <CLI/CLI.hpp>

namespace convene::bench {
namespace {

constexpr const char* about = "Times one operation over a range of sizes, and checks its results.";

constexpr const char* details =
    R"(A size is the larger of a rank's two buffers, in bytes; K, M and G are powers
of 1024. A time is the median over batches of at least 100 us, each as long as
on its slowest rank. Roots take turns. ping_pong is half a round trip of send
and recv. The exit status is 1 if any result is wrong.

Example: convene-run -n 2 --pin convene-bench all_gather -b 1K -e 16M -f 4)";

/// Adds an option whose value is the name of one of the first `count` enumerators.
template <class Enum>
void add_choice(CLI::App& app, const std::string& option, Enum& value, std::size_t count,
                const std::string& help) {
  std::vector<std::string> names;
  names.reserve(count);
  for (std::size_t i = 0; i < count; ++i) names.emplace_back(to_string(static_cast<Enum>(i)));
  const auto choose = [&value, names](const std::string& name) {
    value = static_cast<Enum>(std::find(names.begin(), names.end(), name) - names.begin());
  };
  app.add_option_function<std::string>(option, choose, help)
      ->transform(CLI::IsMember(names, CLI::ignore_case))
      ->default_str(std::string(to_string(value)))
      ->type_name("");
}

void add_studies(CLI::App& app, plan& p) {
  CLI::App& studies = *app.add_option_group("Instead of an operation")->require_option(0, 1);
  const auto add = [&](const std::string& flag, study which, const std::string& help) {
    return studies.add_flag_callback(flag, [&p, which] { p.instead = which; }, help);
  };
  add("--responsiveness", study::responsiveness,
      "Measure a timer's lateness and the library's memory during a 256 MiB all_reduce, and the "
      "CPU time of a rank that waits");
  add("--latency", study::latency,
      "Time single small all_reduces, on idle loops and beside a 256 MiB transfer. The ranks must "
      "share a clock. With --time 0, only try it out");
  add("--overlap", study::overlap,
      "Measure how much of an all_reduce of --max-bytes a progress thread hides behind computing");
  CLI::Option* growth =
      add("--growth", study::growth,
          "Measure the time to connect, and the worst rank's memory, descriptors and messages");
  app.add_option("--local", p.local_ranks, "For --growth: so many ranks in this process")
      ->check(CLI::Range(1, 1024).description(""))
      ->needs(growth);
  add("--joining", study::joining,
      "Time the last rank's join into a group of the others, and that group's small all_reduces "
      "meanwhile. With --time 0, only try it out");
  add("--failures", study::failures,
      "Measure how promptly cancellations and deaths take effect, and the cost of a lane. It "
      "starts its own second rank, so run it without a launcher");
  add("--stalls", study::stalls,
      "Measure how long the loop is held at once while very many lanes, operations or channels "
      "end. It starts its own second rank, and needs 3 GB of memory");
  add("--sync", study::sync,
      "Time a round of each barrier between two coroutines on one thread, and the agreement in "
      "front of a backend. Run it without a launcher");
  add("--transfers", study::transfers,
      "Compare bundles and channels with plain sends, on two ranks that take 1 GB of memory each. "
      "With --time 0, only try them out, on little data");
  add("--views", study::views,
      "Compare lists of blocks, slices and a transpose with contiguous memory, on two ranks. With "
      "--time 0, only try them out");
  add("--reshard", study::resharding,
      "Compare resharding GPT-2 from three ranks to two others with plain sends of as many bytes. "
      "With --time 0, only try it out");
  add("--graphs", study::graphs,
      "Measure compiled graphs on two ranks: round trips, pipelines, and memory over a million "
      "executions. With --time 0, only try them out");
}

}  // namespace

std::variant<plan, int> parse_plan(int argc, char** argv) {
  plan p;
  std::size_t least = 8;
  std::size_t most = std::size_t{16} << 20;
  std::size_t factor = 2;
  double seconds = 0.05;
  bool out_of_place = false;
  const auto bytes = CLI::AsSizeValue(false).description("");
  const auto sensible = CLI::Range(std::size_t{0}, std::size_t{1} << 40).description("");

  CLI::App app(about);
  app.footer(details);
  add_choice(app, "operation", p.op, operation_names.size(), "What to time");
  app.add_option("-b,--min-bytes", least, "The smallest size (default: 8)")
      ->transform(bytes)
      ->check(sensible);
  app.add_option("-e,--max-bytes", most, "The largest size (default: 16M)")
      ->transform(bytes)
      ->check(sensible);
  app.add_option("-f,--factor", factor, "From one size to the next (default: 2)")
      ->check(CLI::Range(2, 1 << 20).description(""));
  app.add_option("--sizes", p.sizes, "These sizes instead, as in 8,1K,1M")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(bytes)
      ->check(sensible);
  add_choice(app, "-d,--dtype", p.type, static_cast<std::size_t>(dtype::float64) + 1,
             "The elements' type");
  add_choice(app, "-o,--op", p.reduction, static_cast<std::size_t>(reduce_op::average) + 1,
             "The reduction");
  app.add_option("-t,--time", seconds, "Seconds for each measurement (default: 0.05)")
      ->check(CLI::Range(0.0, 3600.0).description(""));
  app.add_flag("--out-of-place", out_of_place, "Leave out the in-place measurements");
  app.add_flag("--json", p.json, "Print JSON instead of a table");
  app.add_flag("--allocate", p.allocate, "Take the buffers from communicator::allocate");
  app.add_flag(
      "--rewrite", p.rewrite,
      "Write the input afresh before each call, as a real program would, and time that too");
  app.add_flag(
      "--crowded", p.crowded,
      "Run a thread that only computes beside each rank, have the ranks take turns to come "
      "10 us late, and give the mean time instead of the median");
  app.add_option("--requests", p.requests,
                 "Run all_reduce as a server would: in so many requests at once, each on a lane "
                 "and with a timeout, while failed() is pending. A time is then the total over "
                 "the number of calls")
      ->check(CLI::Range(1, 1024).description(""));
  add_studies(app, p);
  try {
    app.parse(argc, argv);
    if (least > most) throw CLI::ValidationError("--min-bytes is more than --max-bytes");
    if (p.requests > 0 && p.op != operation::all_reduce)
      throw CLI::ValidationError("--requests is only for all_reduce");
  } catch (const CLI::ParseError& e) {
    return app.exit(e) == 0 ? 0 : 2;
  }

  if (p.op == operation::barrier) p.sizes = {0};
  if (p.instead == study::overlap && p.sizes.empty()) p.sizes = {most};
  if (p.sizes.empty()) {
    for (std::size_t size = least; size <= most; size = std::max<std::size_t>(size * factor, 1))
      p.sizes.push_back(size);
  }
  p.time_per_size = std::chrono::duration<double>(seconds);
  p.in_place_too = !out_of_place;
  return p;
}

}  // namespace convene::bench
