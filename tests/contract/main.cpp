// Usage: contract [--local RANKS] [--threads COUNT] [--liveness SECONDS] [--timeout SECONDS]
//                 [--list] [SCENARIO...]
// Without --local it is one rank, to be started by convene-run. CONTRACT_BACKEND may name a
// backend; with "nccl" the ranks take the GPUs in turn.

#include <malloc.h>

#include <thread>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/strand.hpp>

#include <convene/connect.hpp>

#include "contract/ordered_backend.hpp"
#include "contract/scenario.hpp"
#include "contract/stalling_backend.hpp"
#include "core/threads.hpp"
#include "nccl/device.hpp"
#include "support/process.hpp"

namespace convene::test {
namespace {

step run_rank(asio::any_io_executor executor, communicator world, config settings, scenario s) {
  if (!world) world = co_await connect(executor, settings);
  co_await s.run(world);
  co_await world.close();
}

bool uses_gpus() {
  const char* variable = std::getenv("CONTRACT_BACKEND");
  return variable != nullptr && variable == std::string_view("nccl");
}

bool can_run(const scenario& s, int local_ranks) {
  if (s.tensors == placement::stand_in) return uses_gpus() && on_stand_in() && local_ranks == 1;
  return s.tensors != placement::gpu || uses_gpus();
}

/// Otherwise a quarter of the time goes to page faults in the scenarios' large buffers. The named
/// scenarios, which measure the process's memory, run without this.
void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

void run_loop(asio::io_context& io) {
  if (uses_gpus()) mark_loop(true);
  io.run();
}

std::shared_ptr<backend> chosen_backend(const asio::any_io_executor& executor) {
  const char* variable = std::getenv("CONTRACT_BACKEND");
  if (variable == nullptr || uses_gpus()) return nullptr;
  const std::string_view name = variable;
  if (name == "barrier") return std::make_shared<barrier_backend>(executor);
  if (name == "ordered") return std::make_shared<ordered_backend>(executor);
  EXPECT_IN(name, name == "stalling, by id" || name == "stalling, by order");
  return std::make_shared<stalling_backend>(name.ends_with("id"));
}

void run_scenario(const std::string& name, int local_ranks, int threads, int liveness,
                  int timeout) {
  config settings = config::from_environment();
  settings.timeout = std::chrono::seconds(timeout);
  settings.liveness = std::chrono::seconds(liveness);
  if (std::getenv("CONTRACT_MIXED_LINKS") != nullptr && settings.rank % 3 == 1)
    settings.link = link_kind::tcp;

  if (uses_gpus()) settings.cuda_device = settings.rank % gpu_count();
  staging_on_gpu = uses_gpus() && scenarios().at(name).tensors == placement::either;

  runs_on_several_threads = threads > 1;

  asio::io_context io;
  settings.backend = chosen_backend(io.get_executor());
  std::atomic<int> unfinished = std::max(local_ranks, 1);
  for (communicator& world : local_ranks > 0 ? local_world(io.get_executor(), local_ranks, settings)
                                             : std::vector<communicator>(1)) {
    const int rank = world ? world.rank() : settings.rank;
    const auto report = [&, rank](const std::exception_ptr& thrown) {
      try {
        if (thrown) std::rethrow_exception(thrown);
        --unfinished;
      } catch (const std::exception& e) {
        fmt::print(stderr, "{} failed on rank {}: {}\n", name, rank, e.what());
        std::_Exit(1);
      }
    };
    // Asio's cancellation needs a strand; the communicator is given none.
    asio::any_io_executor home = io.get_executor();
    if (threads > 1) home = asio::make_strand(io);
    asio::co_spawn(home,
                   run_rank(io.get_executor(), std::move(world), settings, scenarios().at(name)),
                   report);
  }
  {
    std::vector<std::jthread> others;
    for (int i = 1; i < threads; ++i) others.emplace_back([&io] { run_loop(io); });
    run_loop(io);
  }
  EXPECT_IN(name, unfinished == 0);
}

}  // namespace
}  // namespace convene::test

int main(int argc, char** argv) try {
  using namespace convene::test;
  std::map<std::string, int> settings{
      {"--local", 0}, {"--threads", 1}, {"--liveness", 10}, {"--timeout", 200}};
  std::vector<std::string> names;
  for (int i = 1; i < argc; ++i) {
    if (settings.contains(argv[i]) && i + 1 < argc) {
      settings[argv[i]] = std::stoi(argv[i + 1]);
      ++i;
    } else {
      names.emplace_back(argv[i]);
    }
  }
  const bool only_list = std::erase(names, "--list") > 0;
  const bool all = names.empty();
  if (all) keep_freed_memory();
  for (const auto& [name, s] : scenarios()) {
    if (all && s.by_default && can_run(s, settings["--local"])) names.push_back(name);
  }
  for (const std::string& name : names) {
    if (only_list) {
      say(name);
      continue;
    }
    // The last scenario's NCCL communicators end by waiting for the GPU, which this one may stall.
    convene::core::await_exit_delays(30s);

    const auto start = std::chrono::steady_clock::now();
    run_scenario(name, settings["--local"], settings["--threads"], settings["--liveness"],
                 settings["--timeout"]);
    if (convene::config::from_environment().rank != 0) continue;
    fmt::print("{}: {} ms\n", name, (std::chrono::steady_clock::now() - start) / 1ms);
    static_cast<void>(std::fflush(stdout));
  }
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
