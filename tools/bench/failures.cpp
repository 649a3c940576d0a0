#include "failures.hpp"

#include <unistd.h>

#include <csignal>

#include <fmt/format.h>

#include <convene/convene.hpp>

#include "harness.hpp"
#include "pair.hpp"

namespace convene::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t large = (std::size_t{64} << 20) / sizeof(float);

/// Rank 1's part: it ends with its process, or when rank 0 leaves.
asio::awaitable<milliseconds> keep_reducing(communicator world) {
  std::vector<float> data(large);
  error e;
  while (!e || e == errc::cancelled || e == errc::timed_out)
    std::tie(e) = co_await world.all_reduce(data, data, asio::as_tuple);
  co_return milliseconds();
}

/// The time from when a cancellation or a timeout is due, in mid-transfer, until the handler runs.
template <bool Stop, bool TimeOut>
asio::awaitable<milliseconds> interrupt(communicator world, pid_t peer) {
  if (peer == 0) co_return co_await keep_reducing(world);
  std::vector<float> data(large);
  milliseconds samples;
  for (int i = 0; i < 200; ++i) {
    const auto delay = 1ms + i * 10us;
    const auto due = clock::now() + delay;
    const options opts{.timeout = TimeOut ? delay : forever};
    const pending<> reduction = world.all_reduce(data, data, opts, eager);
    co_await pause(delay / 2);
    if (Stop) kill(peer, SIGSTOP);
    const auto [e] =
        co_await reduction.wait(asio::cancel_at(TimeOut ? due + 1h : due, asio::as_tuple));
    if (e != (TimeOut ? errc::timed_out : errc::cancelled))
      throw std::runtime_error(fmt::format("an all_reduce was not interrupted: {}", e.message()));
    samples.push_back(1e3 * seconds_since(due));
    if (Stop) kill(peer, SIGCONT);
    co_await pause(1ms);
  }
  co_return samples;
}

/// The time from SIGKILL until the handler of `failed` runs.
template <bool Busy, bool Fork>
asio::awaitable<milliseconds> die(communicator world, pid_t peer) {
  if (peer == 0 && Fork && fork() == 0) {
    sleep(2);  // It holds the rank's descriptors for longer than its death may go unnoticed.
    std::_Exit(0);
  }
  std::vector<float> data(Busy ? large : 1);
  co_await world.all_reduce(data, data);
  const pending<> reduction = Busy ? world.all_reduce(data, data, eager) : pending<>();
  const pending<error> watch = world.failed(eager);
  co_await pause(peer == 0 ? 1h : 5ms);
  const auto start = clock::now();
  kill(peer, SIGKILL);
  const error cause = co_await watch.wait();
  if (cause != errc::peer_lost) throw exception(cause);
  co_return milliseconds{1e3 * seconds_since(start)};
}

/// Times a thousand 8-byte all-reduces, so the total in milliseconds is the microseconds for one.
template <bool OnLanes>
asio::awaitable<milliseconds> reduce_thousands(communicator world, pid_t /*peer*/) {
  std::array<float, 2> data{};
  milliseconds samples;
  for (std::uint64_t id = 0; samples.size() < 100;) {
    const auto start = clock::now();
    for (int i = 0; i < 1000; ++i) {
      const communicator request = OnLanes ? world.lane(id++) : world;
      co_await request.all_reduce(data, data);
    }
    samples.push_back(1e3 * seconds_since(start));
  }
  co_return samples;
}

constexpr std::array all_figures{
    figure{"cancel", "Cancelling a 64 MiB all_reduce", interrupt<false, false>},
    figure{"cancel_stopped", "  with the peer stopped", interrupt<true, false>},
    figure{"timeout_stopped", "  by its timeout, with the peer stopped", interrupt<true, true>},
    figure{"death", "Noticing that an idle peer was killed", die<false, false>, 10},
    figure{"death_busy", "  in a 64 MiB all_reduce", die<true, false>, 10},
    figure{"death_forked", "  when it has forked a child", die<false, true>, 4},
    figure{"world", "1,000 all_reduces of 8 B", reduce_thousands<false>},
    figure{"lanes", "  each on a new lane", reduce_thousands<true>},
};

}  // namespace

int measure_failures(bool json) {
  print_figures(all_figures, "Milliseconds", json);
  return 0;
}

}  // namespace convene::bench
