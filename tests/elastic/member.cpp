// One process, for the tests that script joins and evictions: `member PART [NUMBER]`, where the
// parts are those in `play`. A group connects as the environment says. The acceptor is at DOOR_HOST
// and DOOR_PORT, with DOOR_SECRET if that is set. A failure prints "failed: MESSAGE".
//
// With DIE_AFTER set, the process kills itself once that many handlers of its join have run.

#include <csignal>

#include <fmt/format.h>

#include <convene/convene.hpp>

#include "support/loop.hpp"
#include "support/memory.hpp"
#include "support/process.hpp"

namespace {

using namespace std::chrono_literals;
using namespace asio::experimental::awaitable_operators;
using convene::communicator;
using convene::test::say;

std::optional<int> handlers_to_live;

std::string variable(const char* name, const std::string& otherwise = {}) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

convene::config door_settings() {
  convene::config settings = convene::config::from_environment();
  settings.host = variable("DOOR_HOST", "127.0.0.1");
  settings.port = static_cast<std::uint16_t>(std::stoi(variable("DOOR_PORT")));
  settings.secret = variable("DOOR_SECRET", settings.secret);
  return settings;
}

asio::awaitable<communicator> own_group() {
  const auto executor = co_await asio::this_coro::executor;
  co_return co_await convene::connect(executor, convene::config::from_environment());
}

asio::awaitable<int> count_members(communicator group) {
  std::array count{1};
  co_await group.all_reduce(count, count);
  co_return count[0];
}

asio::awaitable<void> end_of_input() {
  asio::posix::stream_descriptor input(co_await asio::this_coro::executor, dup(STDIN_FILENO));
  co_await input.async_wait(asio::posix::descriptor_base::wait_read);
}

using outcome = std::tuple<convene::error, communicator>;

/// The end of standard input stops a root's wait for a request, but not its `admit`.
asio::awaitable<outcome> admit_one(communicator group, int root, const convene::acceptor& door) {
  convene::join_request request;
  if (group.rank() == root) {
    auto first = co_await (door.accept(asio::use_awaitable) || end_of_input());
    if (first.index() == 0) request = std::get<0>(std::move(first));
  }
  co_return co_await group.admit(std::move(request), root, asio::as_tuple);
}

/// The end of standard input cancels it.
asio::awaitable<outcome> join_once(communicator group) {
  asio::cancellation_signal stop;
  asio::posix::stream_descriptor input(group.get_executor(), dup(STDIN_FILENO));
  input.async_wait(asio::posix::descriptor_base::wait_read, [&stop](asio::error_code aborted) {
    if (!aborted) stop.emit(asio::cancellation_type::terminal);
  });
  const convene::config where = door_settings();
  const outcome result = co_await group.join(
      where, "a marked note", asio::bind_cancellation_slot(stop.slot(), asio::as_tuple));
  input.close();
  co_await asio::post(asio::deferred);  // The wait's handler may be queued already.
  co_return result;
}

/// `root` is negative for the group that joins.
asio::awaitable<void> merge(int root) {
  const communicator group = co_await own_group();
  convene::acceptor door;
  if (group.rank() == root) door = convene::acceptor(group.get_executor(), door_settings());
  co_await group.barrier(asio::as_tuple);
  say("ready");
  if (const std::string handlers = variable("DIE_AFTER"); !handlers.empty())
    handlers_to_live = std::stoi(handlers);
  asio::awaitable<outcome> merging = root < 0 ? join_once(group) : admit_one(group, root, door);
  const auto [e, both] = co_await std::move(merging);
  handlers_to_live.reset();
  say(e ? fmt::format("failed: {}", e.message())
        : fmt::format("joined as {} of {}, by {} to rank 0", both.rank(), both.size(),
                      both.transport(0)));
  for (const communicator& world : {group, both}) {
    if (!world) continue;
    const communicator survivors = co_await world.shrink();
    const int count = co_await count_members(survivors);
    say(fmt::format("{} go on", count));
    co_await survivors.close();
    co_await world.close();
  }
}

/// Admits callers, one after another, until the world has `size` ranks.
asio::awaitable<void> grow(bool founds, int size) {
  const auto executor = co_await asio::this_coro::executor;
  const convene::config where = door_settings();
  convene::acceptor door;
  communicator world;
  if (founds) {
    door = convene::acceptor(executor, where);
    world = co_await own_group();
  } else {
    world = co_await convene::join(executor, where);
  }
  while (world.size() < size) {
    convene::join_request request;
    if (founds) request = co_await door.accept();
    const communicator old = world;
    world = co_await old.admit(std::move(request), 0);
    co_await old.close();
  }
  const int count = co_await count_members(world);
  say(fmt::format("{} members in epoch {}", count, world.epoch()));
  co_await world.close();
}

/// Takes each of `count` callers as a pair of its own, all at once.
asio::awaitable<void> pair_with(int count) {
  const convene::acceptor door(co_await asio::this_coro::executor, door_settings());
  say("ready");
  std::vector<convene::pending<communicator>> admits;
  while (std::ssize(admits) < count) {
    const convene::join_request request = co_await door.accept();
    admits.push_back(request.admit(convene::eager));
  }
  const std::vector<communicator> pairs = co_await convene::wait_all(admits);
  for (const communicator& pair : pairs) {
    co_await count_members(pair);
    co_await pair.close();
  }
  say("paired");
}

class usage_check {
 public:
  /// Call it after each round. The last compares the process with what it was after a tenth.
  void after(int round, int rounds) {
    const std::pair now(convene::test::memory_in_use(), convene::test::entries_in("/proc/self/fd"));
    if (round == rounds / 10) early_ = now;
    if (round == rounds - 1)
      say(fmt::format("grew by {} bytes and {} descriptors", now.first - early_.first,
                      now.second - early_.second));
  }

 private:
  std::pair<std::ptrdiff_t, std::ptrdiff_t> early_;
};

/// A group admits a visitor, and shrinks when it has left, again and again.
asio::awaitable<void> host_visitors(int rounds) {
  communicator world = co_await own_group();
  convene::acceptor door;
  if (world.rank() == 0) door = convene::acceptor(world.get_executor(), door_settings());
  usage_check usage;
  for (int round = 0; round < rounds; ++round) {
    convene::join_request request;
    if (world.rank() == 0) request = co_await door.accept();
    const communicator both = co_await world.admit(std::move(request), 0);
    co_await world.close();
    co_await count_members(both);
    world = co_await both.shrink();
    co_await both.close();
    usage.after(round, rounds);
  }
  co_await world.close();
}

asio::awaitable<void> visit(int rounds) {
  const auto executor = co_await asio::this_coro::executor;
  const convene::config where = door_settings();
  usage_check usage;
  for (int round = 0; round < rounds; ++round) {
    const communicator both = co_await convene::join(executor, where);
    co_await count_members(both);
    co_await both.close();
    usage.after(round, rounds);
  }
}

/// The last rank stops. The others queue the frames of `lanes` lanes for it, evict it and go on,
/// and close once standard input has ended.
asio::awaitable<void> evict_the_last(int lanes) {
  const communicator world = co_await own_group();
  co_await world.barrier();
  const int last = world.size() - 1;
  if (world.rank() == last) {
    static_cast<void>(std::raise(SIGSTOP));
  } else {
    const auto [e] = co_await world.barrier({.timeout = 100ms}, asio::as_tuple);
    if (e != convene::errc::timed_out) throw convene::exception(e);
    for (int id = 0; id < lanes; ++id)
      static_cast<void>(world.lane(static_cast<std::uint64_t>(id)));
    if (world.rank() == 0) world.evict(last);
  }
  const communicator rest = co_await world.shrink();
  const int count = co_await count_members(rest);
  say(fmt::format("{} go on", count));
  co_await end_of_input();
  co_await rest.close();
  co_await world.close();
}

asio::awaitable<void> play(const std::string& part, int number) {
  if (part == "admit") return merge(number);
  if (part == "join") return merge(-1);
  if (part == "found" || part == "grow") return grow(part == "found", number);
  if (part == "pair") return pair_with(number);
  if (part == "host") return host_visitors(number);
  if (part == "visit") return visit(number);
  if (part == "evict") return evict_the_last(number);
  throw std::invalid_argument("there is no part called " + part);
}

}  // namespace

int main(int argc, char** argv) try {
  asio::io_context io;
  asio::co_spawn(io, play(argc > 1 ? argv[1] : "", argc > 2 ? std::stoi(argv[2]) : 0),
                 [](const std::exception_ptr& thrown) {
                   if (thrown) std::rethrow_exception(thrown);
                 });
  while (io.run_one() > 0) {
    if (handlers_to_live && (*handlers_to_live)-- == 0) static_cast<void>(std::raise(SIGKILL));
  }
} catch (const std::exception& e) {
  say(fmt::format("failed: {}", e.what()));
  return 1;
}
