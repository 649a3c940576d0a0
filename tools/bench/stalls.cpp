#include "stalls.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <ctime>

#include <convene/convene.hpp>

#include "pair.hpp"

namespace convene::bench {
namespace {

using namespace std::chrono_literals;

enum class burden { lanes, idle_lanes, receives, collectives, channels, arena };
enum class ending { abort, peers_abort, close, death };

/// The thread's own time, which leaves out the moments at which something else had its core.
double thread_milliseconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return 1e3 * static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_nsec);
}

/// What the ranks hold, and the operations of rank 0 that wait on it.
struct holdings {
  auto counted() {
    ++waiting;
    return [this](const error& /*outcome*/, const auto&... /*result*/) { --waiting; };
  }

  void make(const communicator& world, burden what) {
    for (std::uint64_t id = 0; what <= burden::idle_lanes && id < 100000; ++id)
      lanes.push_back(world.lane(id));
    for (std::uint64_t id = 0; what == burden::channels && id < 10000; ++id)
      channels.emplace_back(world, id, 0, std::vector{1});
    if (what == burden::arena && world.rank() == 1) {
      memory = world.allocate(dtype::uint8, shape(std::size_t{2} << 30));
      std::memset(memory.data(), 1, memory.size_bytes());
    }
  }

  void start(const communicator& world, burden what) {
    const bundle value = bundle().add("x", tensor(dtype::float32, shape(4)));
    for (const channel& each : channels) each.write(value, counted());
    for (std::size_t i = 0; what == burden::lanes && i < lanes.size(); ++i)
      lanes[i].recv({}, 1, counted());
    for (int i = 0; what == burden::receives && i < 1000000; ++i) world.recv({}, 1, counted());
    for (int i = 0; what == burden::collectives && i < 1000000; ++i) world.barrier(counted());
    world.failed(counted());
  }

  std::vector<communicator> lanes;
  std::vector<channel> channels;
  tensor memory;
  std::size_t waiting = 0;
};

/// The longest that a handler of the user's has to wait for its turn.
template <burden What, ending How>
asio::awaitable<milliseconds> longest_stall(communicator world, pid_t peer) {
  holdings held;
  held.make(world, What);
  co_await world.barrier();
  if (peer == 0) {
    if (How == ending::death) ::pause();
    co_await world.recv({}, 0, {.tag = 1}, asio::as_tuple);
    if (How == ending::peers_abort) world.abort();
    co_await world.failed();
    co_await pause(1h);
  }
  held.start(world, What);
  co_await pause(500ms);

  double last = thread_milliseconds();
  if (How == ending::abort) world.abort();
  if (How == ending::peers_abort) world.send({}, 1, {.tag = 1}, held.counted());
  if (How == ending::close) world.close(held.counted());
  if (How == ending::death) kill(peer, SIGKILL);
  double longest = 0;
  do {
    co_await pause(1us);
    const double now = thread_milliseconds();
    longest = std::max(longest, now - std::exchange(last, now));
  } while (held.waiting > 0);
  co_return milliseconds{longest};
}

template <burden What, ending How>
constexpr figure stall(const char* key, const char* label) {
  return {key, label, longest_stall<What, How>, 3};
}

constexpr std::array all_stalls{
    stall<burden::lanes, ending::abort>("abort_lanes", "Aborting 100,000 lanes that wait"),
    stall<burden::lanes, ending::peers_abort>("peers_abort_lanes", "  when the peer aborts"),
    stall<burden::lanes, ending::death>("death_lanes", "  when the peer dies"),
    stall<burden::idle_lanes, ending::close>("close_lanes", "Closing 100,000 lanes"),
    stall<burden::receives, ending::abort>("abort_receives", "Aborting a million receives"),
    stall<burden::collectives, ending::abort>("abort_barriers", "Aborting a million barriers"),
    stall<burden::channels, ending::death>("death_channels",
                                           "Losing the reader of 10,000 channels"),
    stall<burden::arena, ending::death>("death_arena", "Losing a peer that has allocated 2 GiB"),
};

}  // namespace

int measure_stalls(bool json) {
  print_figures(all_stalls, "The loop is held for, ms", json);
  return 0;
}

}  // namespace convene::bench
