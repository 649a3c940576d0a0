// A trainer pushes versions of its weights to replicas, which serve requests meanwhile. Each
// replica is a process of its own, which joins the trainer as a pair. So one that is slow, is
// killed or is added holds up nobody, and a newcomer starts with the current weights.
//
//   replicas                  runs a trainer, and starts, kills, replaces and adds its replicas
//
// Or start each yourself, in any order, with MASTER_PORT (and MASTER_ADDR and CONVENE_SECRET) set:
//
//   replicas trainer
//   replicas replica NAME

#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <map>
#include <string>

#include <convene/convene.hpp>

namespace {

using namespace std::chrono_literals;
using namespace asio::experimental::awaitable_operators;

void say(const std::string& line) {
  std::puts(line.c_str());
  static_cast<void>(std::fflush(stdout));
}

asio::awaitable<void> work_for(std::chrono::milliseconds time) {
  asio::steady_timer timer(co_await asio::this_coro::executor, time);
  co_await timer.async_wait();
}

/// Every element is the version, so that a mixture of two would show.
convene::bundle make_weights(int version) {
  convene::bundle weights;
  weights.add("embedding", convene::tensor(convene::dtype::float32, {1000, 128}));
  weights.add("head.weight", convene::tensor(convene::dtype::float32, {128, 10}));
  weights.add("head.bias", convene::tensor(convene::dtype::float32, {10}));
  for (const auto& t : weights.tensors()) std::ranges::fill(t.as<float>(), version);
  return weights.set_metadata(std::to_string(version));
}

int version_of(const convene::bundle& b) { return std::stoi(std::string(b.metadata())); }

class trainer {
 public:
  trainer(const asio::any_io_executor& executor, const convene::config& settings)
      : door_(executor, settings), changed_(executor) {}

  std::uint16_t port() const { return door_.port(); }

  /// Trains until `until` has returned. Then each replica gets the last version, and is told to
  /// end.
  asio::awaitable<void> run(asio::awaitable<void> until) {
    co_await (train() || admit_replicas() || std::move(until));
    door_.close();
    co_await change([this] { has_ended_ = true; });
    co_await wait([this] { return pushers_ == 0; });
  }

  /// Waits until that replica has taken `count` versions.
  asio::awaitable<void> has_pushed(std::string name, int count) {
    co_await wait([&] { return pushes_[name] >= count; });
  }

 private:
  template <class Change>
  asio::awaitable<void> change(Change apply) {
    const auto guard = co_await changed_.lock();
    apply();
    changed_.notify_all();
  }

  template <class Condition>
  asio::awaitable<void> wait(Condition holds) {
    auto guard = co_await changed_.lock();
    co_await changed_.wait(guard, holds);
  }

  /// Each version has tensors of its own, since a pusher may still be sending an older one.
  asio::awaitable<void> train() {
    while (true) {
      co_await work_for(10ms);
      co_await change([this] { latest_ = make_weights(version_of(latest_) + 1); });
    }
  }

  asio::awaitable<void> admit_replicas() {
    while (true) {
      convene::join_request request = co_await door_.accept();
      ++pushers_;
      asio::co_spawn(door_.get_executor(), serve_replica(std::move(request)), asio::detached);
    }
  }

  asio::awaitable<void> serve_replica(convene::join_request request) {
    try {
      const convene::communicator pair = co_await request.admit({.timeout = 30s});
      co_await push(pair, request.note());
      co_await pair.close();
    } catch (const convene::exception& e) {
      say("trainer: gave up on replica " + request.note() + ": " + e.what());
    }
    co_await change([this] { --pushers_; });
  }

  /// A send waits for its receiver, so a slow replica skips versions and nothing piles up.
  asio::awaitable<void> push(convene::communicator pair, std::string name) {
    for (int version = 0; !has_ended_ || version < version_of(latest_);) {
      co_await wait([&] { return has_ended_ || version < version_of(latest_); });
      version = version_of(latest_);
      co_await convene::send_bundle(pair, latest_, 1, {.timeout = 30s});
      co_await change([&] { ++pushes_[name]; });
    }
  }

  convene::acceptor door_;
  convene::condition changed_;
  convene::bundle latest_ = make_weights(1);
  std::map<std::string, int> pushes_;
  int pushers_ = 0;
  bool has_ended_ = false;
};

/// Receives into spare tensors, and swaps them in only once a version is whole. It returns when the
/// trainer closes. If the trainer is lost instead, it joins the next, and the old weights serve on.
asio::awaitable<void> update(std::string name, convene::bundle& live) {
  const auto executor = co_await asio::this_coro::executor;
  const auto settings = convene::config::from_environment();
  convene::bundle spare = make_weights(0);
  while (true) {
    const convene::communicator pair = co_await convene::join(executor, settings, name);
    for (bool is_first = true; true; is_first = false) {
      const auto [e, received] =
          co_await convene::recv_bundle(pair, 0, convene::intake::into(spare), asio::as_tuple);
      if (e == convene::errc::closed) co_return;
      if (e) break;
      spare = std::exchange(live, received);
      if (is_first) say("replica " + name + ": joined at version " + std::string(live.metadata()));
      if (name == "slow") co_await work_for(100ms);
    }
  }
}

/// A request reads the weights with no `co_await` in between, so they cannot be swapped under it.
asio::awaitable<void> serve(const convene::bundle& live, const bool& has_ended, int& requests) {
  while (!has_ended) {
    co_await work_for(1ms);
    ++requests;
    const auto version = static_cast<float>(version_of(live));
    for (const auto& t : live.tensors()) {
      if (std::ranges::count(t.as<float>(), version) != std::ssize(t))
        throw std::runtime_error("a request saw a mixture of versions");
    }
  }
}

asio::awaitable<void> run_replica(std::string name) {
  convene::bundle live = make_weights(0);
  bool has_ended = false;
  int requests = 0;
  const auto update_to_the_end = [&]() -> asio::awaitable<void> {
    co_await update(name, live);
    has_ended = true;
  };
  co_await (serve(live, has_ended, requests) && update_to_the_end());
  say("replica " + name + ": served " + std::to_string(requests) +
      " requests, the last with version " + std::string(live.metadata()));
}

asio::awaitable<void> until_signalled() {
  asio::signal_set signals(co_await asio::this_coro::executor, SIGINT, SIGTERM);
  co_await signals.async_wait();
}

asio::awaitable<void> run_trainer() {
  const auto settings = convene::config::from_environment();
  if (settings.port == 0) throw std::invalid_argument("set MASTER_PORT, for the replicas to call");
  trainer own(co_await asio::this_coro::executor, settings);
  co_await own.run(until_signalled());
}

pid_t start_replica(std::string name) {
  std::string program = "/proc/self/exe";
  std::string role = "replica";
  const std::array<char*, 4> arguments{program.data(), role.data(), name.data(), nullptr};
  pid_t child = 0;
  if (const int code =
          posix_spawn(&child, arguments[0], nullptr, nullptr, arguments.data(), environ))
    throw std::system_error(code, std::system_category(), "cannot start a replica");
  return child;
}

/// Does to the replicas what a cluster's scheduler would.
asio::awaitable<void> disturb(trainer& own) {
  start_replica("steady");
  const pid_t victim = start_replica("unlucky");
  co_await (own.has_pushed("steady", 10) && own.has_pushed("unlucky", 10));
  kill(victim, SIGKILL);
  start_replica("replacement");
  co_await own.has_pushed("replacement", 10);
  start_replica("slow");
  co_await own.has_pushed("slow", 3);
}

asio::awaitable<void> run_all() {
  trainer own(co_await asio::this_coro::executor, convene::config::from_environment());
  setenv("MASTER_PORT", std::to_string(own.port()).c_str(), 1);
  co_await own.run(disturb(own));
}

asio::awaitable<void> play(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return run_all();
  if (arguments.size() == 1 && arguments[0] == "trainer") return run_trainer();
  if (arguments.size() == 2 && arguments[0] == "replica") return run_replica(arguments[1]);
  throw std::invalid_argument("usage: replicas [trainer | replica NAME]");
}

}  // namespace

int main(int argc, char** argv) try {
  asio::io_context io;
  auto done = asio::co_spawn(io, play({argv + 1, argv + argc}), asio::use_future);
  io.run();
  done.get();
  while (wait(nullptr) > 0) continue;
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
