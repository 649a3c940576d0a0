// Ranks that die, stop or exit: contract rule 8. Those where a rank dies are run by
// comm/test_loss.py, since convene-run would end the job.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <numeric>
#include <thread>

#include <asio/cancel_after.hpp>
#include <asio/detached.hpp>

#include <convene/channel.hpp>
#include <convene/object_store.hpp>
#include <convene/plan.hpp>

#include "contract/trial.hpp"
#include "support/process.hpp"
#include "transfer/samples.hpp"

namespace convene::test {
namespace {

int setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? 0 : std::stoi(value);
}

/// From another thread, so that it may strike anywhere, in the middle of a frame too.
void signal_self_after(std::chrono::microseconds delay, int number) {
  std::thread([delay, number] {
    std::this_thread::sleep_for(delay);
    kill(getpid(), number);
  }).detach();
}

/// Large all-reduces, each checked, until one fails.
asio::awaitable<error> transfer_until_failure(communicator group) {
  const options opts{.timeout = forever};
  for (int round = 0;; ++round) {
    std::vector<int> data(1 << 19, round);
    const error e = co_await outcome_of(group.all_reduce(data, data, opts));
    if (e) co_return e;
    EXPECT(data == std::vector(data.size(), round * group.size()));
  }
}

void expect_loss_of(int victim, const error& e) {
  EXPECT_ERROR(e, errc::peer_lost, fmt::format("rank {} ", victim));
  EXPECT(names_only(e, victim));
}

/// Returns the survivors. The victim does not return.
asio::awaitable<communicator> outlive(communicator group, int victim, std::uint64_t dice) {
  const communicator others = co_await group.split(group.rank() == victim ? -1 : 0, 0);
  const communicator lane = group.lane(1);
  co_await group.barrier();  // With GPUs, transfers need the group to have been set up.
  co_await report_to(group, victim);
  if (group.rank() == victim) {
    if (setting("CONTRACT_FORK") != 0) fork_child();
    signal_self_after(std::chrono::microseconds(dice % 20000), SIGKILL);
  }
  if (setting("CONTRACT_BUSY") != 0) expect_loss_of(victim, co_await transfer_until_failure(group));
  expect_loss_of(victim, co_await group.failed());
  expect_loss_of(victim, co_await outcome_of(group.recv({}, victim)));
  expect_loss_of(victim, co_await outcome_of(lane.barrier()));
  expect_loss_of(victim, co_await outcome_of(group.lane(2).barrier()));

  co_await expect_usable(others);
  const auto survivor = [&](int rank) { return rank < victim ? rank : rank + 1; };
  const bytes message = random_bytes(200000, dice);
  bytes received(message.size());
  const pending<> sending = group.send(message, survivor(next_rank(others)), eager);
  co_await group.recv(received, survivor(previous_rank(others)));
  co_await sending.wait();
  EXPECT(received == message);

  const communicator rest = co_await group.shrink();
  EXPECT(rest.rank() == others.rank() && rest.size() == others.size());
  co_return rest;
}

/// From rank CONTRACT_VICTIM on, each dies in turn, until one is left.
NAMED_SCENARIO(survivors_shrink_and_go_on) {
  communicator group = world;
  for (int victim = setting("CONTRACT_VICTIM"); group.size() > 1; victim %= group.size()) {
    const int seed = 8 * victim + group.size();
    group = co_await outlive(group, victim, mix(static_cast<std::uint64_t>(seed)));
    const trial_settings settings{.kind = op_kind::all_reduce, .count = 50000};
    co_await run_trial(group, settings);
  }
  say("survived");
}

/// Rank 1 dies, and then rank 0 does, after CONTRACT_TURNS turns of its loop in `shrink`.
NAMED_SCENARIO(a_second_death_leaves_agreement) {
  co_await report_to(world, 1);
  if (world.rank() == 1) kill(getpid(), SIGKILL);
  const error cause = co_await world.failed();
  // Both may be dead by now.
  expect_loss_of(world.rank() > 0 && names_only(cause, 0) ? 0 : 1, cause);
  const pending<communicator> shrinking = world.shrink(eager);
  if (world.rank() == 0) {
    for (int turn = 0; turn < setting("CONTRACT_TURNS"); ++turn) co_await pause(100us);
    kill(getpid(), SIGKILL);
  }
  communicator group = co_await shrinking.wait();
  const int first_size = group.size();
  if (first_size == world.size() - 1) {
    expect_loss_of(0, co_await outcome_of(group.barrier()));
    group = co_await group.shrink();
  }
  EXPECT(group.rank() == world.rank() - 2 && group.size() == world.size() - 2);
  const std::vector<int> sizes = co_await collect(group, first_size);
  EXPECT(sizes == std::vector(sizes.size(), first_size));
  say("survived");
}

/// With the stalling backend, in which the last rank dies.
NAMED_SCENARIO(a_death_in_the_backend_ends_the_operation) {
  const int victim = world.size() - 1;
  const communicator others = co_await world.split(world.rank() == victim ? -1 : 0, 0);
  co_await report_to(world, victim);
  expect_loss_of(victim, co_await outcome_of(world.lane(1).broadcast({}, victim)));
  expect_loss_of(victim, co_await world.failed());
  co_await others.barrier();
  const communicator rest = co_await world.shrink();
  EXPECT(rest.members() == others.members());
  co_await rest.barrier();
  say("survived");
}

/// Empty if there is no such process.
std::string state_of(int pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  std::string word;
  while (status >> word && word != "State:") continue;
  return status >> word ? word : "";
}

bool is_stopped(int pid) { return state_of(pid) == "T"; }

/// Rank 0 sends to the victim if CONTRACT_RECEIVES is set, and otherwise receives from it. The
/// receiver kills the victim, and sees it dead, when more is to come than a link can hold.
step lose_a_bundle(communicator world, int victim, int pid) {
  const auto strike = [&](std::size_t /*done*/, std::size_t /*total*/) {
    kill(pid, SIGKILL);
    while (state_of(pid) != "Z" && !state_of(pid).empty()) std::this_thread::yield();
  };
  const int peer = victim - world.rank();
  error e;
  if ((world.rank() == victim) == (setting("CONTRACT_RECEIVES") != 0)) {
    e = co_await error_of(recv_bundle(world, peer, {.progress = strike}));
  } else {
    const bundle value = bundle().add("long", tensor(dtype::uint8, shape(96 << 20)));
    e = co_await outcome_of(send_bundle(world, value, peer));
  }
  expect_loss_of(victim, e);
}

/// The victim dies in its task, while the others wait for it in a collective or for its result.
NAMED_SCENARIO(a_lost_rank_fails_every_execution) {
  const int victim = setting("CONTRACT_VICTIM");
  const auto fatal = [&](const tensor& in) {
    if (world.rank() == victim && in.size() == 1) static_cast<void>(raise(SIGKILL));
    return in;
  };
  graph g;
  const node x = g.input();
  const node first = g.task(0, fatal, x);
  g.output(g.all_reduce({g.task(1, fatal, first), g.task(2, fatal, first)}));
  const plan p = co_await compile(world, g, 0);
  co_await outcome_of(world.barrier());  // So that none is still compiling.
  if (world.rank() != 0) {
    expect_loss_of(victim, co_await outcome_of(p.serve()));
  } else {
    const tensor harmless(dtype::int32, shape(100000));
    co_await p.execute(harmless);
    std::vector<pending<std::vector<tensor>>> started;
    started.push_back(p.execute(tensor(dtype::int32, shape(1)), eager));
    while (started.size() < 30) started.push_back(p.execute(harmless, eager));
    for (const auto& each : started) expect_loss_of(victim, co_await error_of(each.wait()));
    expect_loss_of(victim, co_await error_of(p.execute(harmless)));
  }
  co_await p.close();
  say("survived");
}

/// The last rank dies in mid-bundle, while it is also a writer, a reader, an owner and an offerer.
NAMED_SCENARIO(transfers_outlive_a_rank) {
  const int victim = last_rank(world);
  const int pid = (co_await collect(world, getpid())).back();
  std::vector<int> survivors(static_cast<std::size_t>(victim));
  std::iota(survivors.begin(), survivors.end(), 0);
  const bundle value = sample(sort::medium, world.rank());
  const channel from_victim(world, 0, victim, survivors);
  const channel to_victim(world, 0, 0, {victim});
  const object_store store(world);
  std::vector<object_ref> refs(survivors.size() + 1, store.put(value));
  const auto own = std::span(refs).subspan(static_cast<std::size_t>(world.rank()), 1);
  co_await world.all_gather(std::as_bytes(own), std::as_writable_bytes(std::span(refs)));
  if (world.rank() == victim) {
    co_await from_victim.write(sample(sort::tiny, 0));
    for (const int rank : survivors) send_bundle(world, value, rank, {.tag = 1}, asio::detached);
    co_await world.barrier();
    co_await lose_a_bundle(world, victim, pid);
  }
  const offer held = co_await recv_offer(world, victim, {.tag = 1});
  const pending<> serving = store.serve(eager);
  const pending<bundle> getting = store.get(refs.back(), eager);
  const pending<bundle> from_anyone = recv_bundle(world, any_rank, {.tag = 2}, eager);
  const pending<> writing = world.rank() == 0 ? to_victim.write(value, eager) : pending<>();
  // Others may still be in it when the victim dies.
  co_await outcome_of(world.barrier());
  if (world.rank() == 0) co_await lose_a_bundle(world, victim, pid);

  expect_loss_of(victim, co_await error_of(getting.wait()));
  expect_loss_of(victim, co_await error_of(store.get(refs.back())));
  expect_loss_of(victim, co_await error_of(held.accept()));
  expect_loss_of(victim, co_await error_of(broadcast_bundle(world, value, 0)));
  if (writing) expect_loss_of(victim, co_await outcome_of(writing.wait()));
  const bundle written = co_await from_victim.read();
  EXPECT(is_sample(world, written, sort::tiny, 0));
  expect_loss_of(victim, co_await error_of(from_victim.read()));

  if (victim == 1) {
    expect_loss_of(victim, co_await error_of(from_anyone.wait()));
  } else {
    const int next = (world.rank() + 1) % victim;
    const bundle pulled = co_await store.get(refs[static_cast<std::size_t>(next)]);
    co_await send_bundle(world, pulled, next, {.tag = 2});
    const bundle returned = co_await from_anyone.wait();
    EXPECT(is_sample(world, returned, sort::medium, world.rank()));
  }
  EXPECT(!serving.ready());
  say("survived");
}

/// The last rank stops after `turns` turns of the collective, or before it if that is negative.
step cancel_while_a_rank_is_stopped(communicator world, communicator others, int pid, int turns) {
  trial t(world, {.kind = op_kind::all_reduce, .count = 1 << 19});
  co_await report_to(world, world.size() - 1);
  if (!others && turns < 0) kill(pid, SIGSTOP);
  const bool times_out = turns % 2 != 0;
  const pending<> started = t.operation()(eager);
  error e;
  if (others) {
    while (!is_stopped(pid)) co_await pause(1ms);
    const pending<> next = world.barrier({.timeout = times_out ? 5ms : forever}, eager);
    std::tie(e) = co_await started.wait(asio::cancel_after(5ms, asio::as_tuple));
    const auto [second] =
        co_await next.wait(asio::cancel_after(times_out ? 1h : 1ms, asio::as_tuple));
    EXPECT_IN(second.message(), second == (times_out ? errc::timed_out : errc::cancelled));
  } else {
    for (int turn = 0; turn < turns; ++turn) co_await asio::post(asio::deferred);
    if (turns >= 0) kill(pid, SIGSTOP);
    e = co_await outcome_of(started.wait());
    co_await outcome_of(world.barrier());
  }
  if (e || (others && turns <= 0)) {
    EXPECT_ERROR(e, errc::cancelled, "cancelled by rank");
  } else {
    t.verify();
  }
  t.reuse();
  if (others) co_await others.barrier();
  if (world.rank() == 0) kill(pid, SIGCONT);
  co_await expect_usable(world);
  t.verify();
}

/// Sends more than a link holds. Each message arrives as it was sent, or fails at both ends.
step time_out_sends_to_a_stopped_rank(communicator world, int pid) {
  const int last = world.size() - 1;
  bytes data(30000);
  // The loop counts failures, since the stopped rank's kernel may take more again after a while.
  constexpr int failures = 150;
  std::vector<int> sent(400, -1);
  co_await report_to(world, last);
  if (world.rank() == last) kill(pid, SIGSTOP);
  while (world.rank() == 0 && !is_stopped(pid)) co_await pause(1ms);
  for (std::size_t i = 0;
       i < sent.size() && world.rank() == 0 && std::ranges::count(sent, 0) < failures; ++i) {
    std::ranges::fill(data, static_cast<std::byte>(i));
    const error e = co_await outcome_of(world.send(data, last, {.timeout = 200us}));
    sent[i] = e ? 0 : 1;
  }
  if (world.rank() == 0) kill(pid, SIGCONT);
  co_await world.broadcast(sent, 0);
  EXPECT(sent.front() == 1 && std::ranges::count(sent, 0) == failures);
  for (std::size_t i = 0; i < sent.size() && sent[i] >= 0 && world.rank() == last; ++i) {
    const error e = co_await outcome_of(world.recv(data, 0));
    EXPECT(sent[i] == 0 ? e == errc::timed_out
                        : !e && data == bytes(data.size(), static_cast<std::byte>(i)));
  }
}

NAMED_SCENARIO(a_stopped_rank_delays_no_cancellation) {
  const std::vector<int> pids = co_await collect(world, getpid());
  const communicator others = co_await world.split(world.rank() == world.size() - 1 ? -1 : 0, 0);
  for (const int turns : std::array{-1, 0, 1, 2, 5, 20})
    co_await cancel_while_a_rank_is_stopped(world, others, pids.back(), turns);
  co_await time_out_sends_to_a_stopped_rank(world, pids.back());
}

/// It ends rank 0's process, so it must be the last scenario of a run.
NAMED_SCENARIO(a_root_that_exits_loses_nothing) {
  std::vector<bytes> messages;
  std::vector<pending<>> started;
  for (std::uint64_t i = 0; i < 60; ++i) {
    const std::size_t size = i == 0 ? 3000000 : 16000;
    messages.push_back(world.rank() == 0 ? random_bytes(size, i) : bytes(size));
    if (world.rank() == 1 && i % 20 == 1) std::this_thread::sleep_for(100ms);
    started.push_back(world.broadcast(messages.back(), 0, eager));
    if (world.rank() == 0) continue;
    co_await started.back().wait();
    EXPECT(messages.back() == random_bytes(size, i));
  }
  co_await world.close();
  if (world.rank() == 0) std::_Exit(0);
}

}  // namespace
}  // namespace convene::test
