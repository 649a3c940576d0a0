// convene-gpu-bench: what an awaited operation and a turn cost, over calling NCCL and blocking.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <CLI/CLI.hpp>

#include "core/environment.hpp"
#include "gpu_rank.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20;
constexpr double least_bandwidth_ratio = 0.98;
constexpr std::size_t bandwidth_counts_from = 64 * mebibyte;
constexpr double most_extra_for_a_call = 1e-6;
constexpr double most_extra_for_a_turn = 15e-6;
constexpr int calls_in_a_step = 160;  // Two for each layer of a large model.

constexpr const char* details =
    R"(Bare is ncclAllReduce and cudaStreamSynchronize on a communicator of its own.
A round times a batch of each, out of place, as long as on its slowest rank; a
time is the median over the rounds. Turns are timed at the smallest size. The
cost of a call is the host's time in it, and the cost of a turn is the whole
time of one that has one call. The exit status is 1 if any result is wrong, but
not if a goal is missed.

Example: convene-run -n 2 convene-gpu-bench --sizes 8,16M)";

struct gpu_plan {
  std::vector<std::size_t> sizes{
      8, 1 << 10, 64 << 10, mebibyte, 16 * mebibyte, 64 * mebibyte, 256 * mebibyte};
  int rounds = 15;
  double batch_seconds = 0.02;
  bool to_self = false;
};

/// Returns the plan, or an exit status if it has printed help or an error.
std::variant<gpu_plan, int> parse_gpu_plan(int argc, char** argv) {
  gpu_plan p;
  CLI::App app("Times a float32 all-reduce on GPUs, awaited and in turns, against bare NCCL.");
  app.footer(details);
  app.add_option("--sizes", p.sizes, "In bytes (default: 8,1K,64K,1M,16M,64M,256M)")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(sizeof(float), std::size_t{1} << 40).description(""));
  app.add_option("-r,--rounds", p.rounds, "For each size (default: 15)")
      ->check(CLI::Range(1, 1 << 20).description(""));
  app.add_option("-t,--time", p.batch_seconds, "Seconds for each batch (default: 0.02)")
      ->check(CLI::Range(0.0, 3600.0).description(""));
  app.add_flag(
      "--self", p.to_self,
      "Time a send to this rank itself with its receive. Unlike an all-reduce on one rank, "
      "which is a plain copy, that takes NCCL's real way to a launch");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& e) {
    return app.exit(e) == 0 ? 0 : 2;
  }
  return p;
}

struct comparison {
  step_time bare;
  step_time ours;
};

step_time median(const std::vector<step_time>& rounds) {
  const auto of = [&rounds](double step_time::* member) {
    std::vector<double> values(rounds.size());
    std::ranges::transform(rounds, values.begin(), member);
    return median_of(values);
  };
  return {.whole = of(&step_time::whole), .per_call = of(&step_time::per_call)};
}

comparison compare(gpu_rank& self, way w, std::size_t bytes, int calls, const gpu_plan& p) {
  const std::size_t count = bytes / sizeof(float);
  const step_plan step{.in = self.allocate(count), .out = self.allocate(count), .calls = calls};
  self.verify(way::bare, step);
  self.verify(w, step);

  const double once = self.time(w, step, 1).whole;
  const auto times = static_cast<int>(std::clamp(p.batch_seconds / once, 1.0, 1e6));
  std::vector<step_time> bare;
  std::vector<step_time> ours;
  for (int round = 0; round < p.rounds; ++round) {
    // Bare NCCL and convene alternate in going first.
    if (round % 2 == 0) bare.push_back(self.time(way::bare, step, times));
    ours.push_back(self.time(w, step, times));
    if (round % 2 == 1) bare.push_back(self.time(way::bare, step, times));
  }
  return {.bare = median(bare), .ours = median(ours)};
}

/// Prints a row at a time, and then whether the goal was met at all of its sizes.
class awaited_table {
 public:
  awaited_table(int ranks, bool to_self) {
    int version = 0;
    check(ncclGetVersion(&version));
    fmt::print("# float32 {} on {} ranks, NCCL {}.{}.{}\n", to_self ? "send to self" : "all_reduce",
               ranks, version / 10000, version / 100 % 100, version % 100);
    constexpr auto layout = "#{:>11} {:>11} {:>11} {:>10} {:>10} {:>10} {:>7}\n";
    fmt::print(layout, "size", "bare", "awaited", "extra", "algbw", "of bare's", "goal");
    fmt::print(layout, "(B)", "(us)", "(us)", "(us)", "(GB/s)", "(%)", "");
  }

  void add(std::size_t bytes, const comparison& c) {
    const double ratio = c.bare.whole / c.ours.whole;
    const char* verdict = "-";
    if (bytes >= bandwidth_counts_from) {
      const bool met = ratio >= least_bandwidth_ratio;
      ++sizes_;
      misses_ += met ? 0 : 1;
      verdict = met ? "met" : "missed";
    }
    fmt::print("{:12} {:11.2f} {:11.2f} {:10.2f} {:10.2f} {:10.1f} {:>7}\n", bytes,
               c.bare.whole * 1e6, c.ours.whole * 1e6, (c.ours.whole - c.bare.whole) * 1e6,
               static_cast<double>(bytes) / c.ours.whole / 1e9, ratio * 100, verdict);
    static_cast<void>(std::fflush(stdout));
  }

  void finish() const {
    const std::string measured =
        misses_ == 0 ? "met" : fmt::format("missed at {} of {} sizes", misses_, sizes_);
    fmt::print("# At least {:g}% of the bandwidth from {} MiB: {}\n", least_bandwidth_ratio * 100,
               bandwidth_counts_from / mebibyte, sizes_ == 0 ? "not measured" : measured);
  }

 private:
  int sizes_ = 0;
  int misses_ = 0;
};

void print_turns(std::size_t bytes, const comparison& one_call, const comparison& many_calls) {
  fmt::print("#\n#{:<24} {:>11} {:>11} {:>10}\n", fmt::format(" {} B, in us", bytes), "bare",
             "in a turn", "extra");
  const auto row = [](std::string_view name, double bare, double ours) {
    fmt::print("  {:<23} {:11.2f} {:11.2f} {:10.2f}\n", name, bare * 1e6, ours * 1e6,
               (ours - bare) * 1e6);
    return ours - bare;
  };
  const double call = row("a call", many_calls.bare.per_call, many_calls.ours.per_call);
  const double whole = row("a step of 1 call", one_call.bare.whole, one_call.ours.whole);
  row(fmt::format("a step of {} calls", calls_in_a_step), many_calls.bare.whole,
      many_calls.ours.whole);
  const auto judge = [](std::string_view name, double extra, double most) {
    fmt::print("# Under {:g} us more for {}: {}\n", most * 1e6, name,
               extra < most ? "met" : "missed");
  };
  judge("a call in a turn", call, most_extra_for_a_call);
  judge("a turn", whole, most_extra_for_a_turn);
}

void measure_on_gpu(const gpu_plan& p) {
  config settings = config::from_environment();
  const auto local_rank = core::read_number("LOCAL_RANK", 0, config::max_size - 1);
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  settings.cuda_device = local_rank.value_or(settings.rank) % devices;
  check(cudaSetDevice(*settings.cuda_device));

  gpu_rank self(settings, p.to_self);
  std::optional<awaited_table> table;
  if (settings.rank == 0) table.emplace(settings.size, p.to_self);
  const auto in_floats = [](std::size_t bytes) { return bytes / sizeof(float) * sizeof(float); };
  for (const std::size_t bytes : p.sizes) {
    const comparison c = compare(self, way::awaited, bytes, 1, p);
    if (table) table->add(in_floats(bytes), c);
  }
  if (table) table->finish();

  const std::size_t smallest = in_floats(std::ranges::min(p.sizes));
  self.open_queue(smallest);
  const comparison one_call = compare(self, way::in_turn, smallest, 1, p);
  const comparison many_calls = compare(self, way::in_turn, smallest, calls_in_a_step, p);
  if (table) print_turns(smallest, one_call, many_calls);
  self.close();
}

}  // namespace
}  // namespace convene::bench

int main(int argc, char** argv) try {
  using namespace convene::bench;
  const auto parsed = parse_gpu_plan(argc, argv);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  measure_on_gpu(std::get<gpu_plan>(parsed));
} catch (const std::exception& e) {
  std::fprintf(stderr, "convene-gpu-bench: %s\n", e.what());
  return 1;
}
