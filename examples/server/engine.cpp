#include "engine.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <span>
#include <type_traits>

namespace server {

/// All that is sent on the world itself, where the order of collectives matters.
struct engine::order {
  std::uint64_t lane = 0;
  job kind = job::embed;
  std::uint64_t bytes = 0;
};

namespace {

using namespace asio::experimental::awaitable_operators;
using convene::errc;

// Orders outlive the requests that time out on a stuck rank, so they have a limit of their own.
constexpr std::size_t max_undelivered = 2 * most_requests;

// A new rank that is stuck must not keep rank 0 from mending the group for long.
constexpr std::chrono::seconds admit_timeout(10);

template <class Record>
std::span<std::byte> bytes_of(Record& record) {
  static_assert(std::has_unique_object_representations_v<Record>);
  return std::as_writable_bytes(std::span(&record, 1));
}

/// Calls `work` on the pool, and resumes on the caller's executor. A cancellation takes effect only
/// afterwards, so `work` may use the caller's variables.
template <class Work>
auto on_pool(asio::thread_pool& pool, Work work) {
  return asio::co_spawn(
      pool, [work]() -> asio::awaitable<std::invoke_result_t<Work>> { co_return work(); },
      asio::bind_cancellation_slot(asio::cancellation_slot(), asio::use_awaitable));
}

[[noreturn]] void fail(errc code, std::string why) {
  throw convene::exception(convene::error(code, std::move(why)));
}

void report(const convene::error& e) {
  std::fprintf(stderr, "%s\n", std::string(e.message()).c_str());
}

/// A new rank's note. Ranks with different models would agree on every collective, and give wrong
/// answers.
std::string describe(const model::settings& m) {
  return "--layers " + std::to_string(m.layers) + " --hidden " + std::to_string(m.hidden) +
         " --seed " + std::to_string(m.seed);
}

}  // namespace

asio::awaitable<convene::communicator> enter_world(options settings) {
  const auto executor = co_await asio::this_coro::executor;
  auto config = convene::config::from_environment();
  if (settings.join.empty()) co_return co_await convene::connect(executor, config);
  config.host = settings.join;
  const std::string note = describe(settings.model);
  co_return co_await convene::join(executor, config, note);
}

engine::engine(convene::communicator world, const options& settings)
    : settings_(settings),
      world_(std::move(world)),
      pool_(settings.threads),
      stop_(world_.get_executor(), asio::steady_timer::time_point::max()),
      counters_{.pid = static_cast<std::uint64_t>(getpid())} {}

asio::awaitable<void> engine::start() {
  adopt(world_, co_await load_shard(world_));
  if (!settings_.join.empty()) co_return;  // Rank 0 has checked this rank's model.
  std::vector<model::settings> models(static_cast<std::size_t>(world_.size()));
  co_await world_.all_gather(bytes_of(settings_.model), std::as_writable_bytes(std::span(models)));
  if (std::ranges::count(models, settings_.model) != world_.size()) {
    fail(errc::mismatch, "the ranks differ in --layers, --hidden or --seed");
  }
  if (!leads() || settings_.join_port == 0) co_return;
  auto config = convene::config::from_environment();
  config.port = settings_.join_port;
  door_ = convene::acceptor(world_.get_executor(), config);
}

asio::awaitable<engine::shared_shard> engine::load_shard(convene::communicator world) {
  co_return co_await on_pool(pool_, [&] {
    return std::make_shared<const model::shard>(settings_.model, world.rank(), world.size());
  });
}

/// The requests that are running keep their lanes of the old world, and their old weights.
void engine::adopt(convene::communicator world, shared_shard weights) {
  world_ = std::move(world);
  weights_ = std::move(weights);
  // Lane 0 carries nothing. Aborting it tells all ranks that one has been asked to stop.
  stop_lane_ = world_.lane(0);
  stop_lane_.failed([this](const convene::error&, const convene::error& cause) {
    if (cause == errc::aborted) ask_to_stop();
  });
  if (stopping_) stop_lane_.abort();
}

/// Returns whether there is a working group again.
asio::awaitable<bool> engine::recover(convene::error cause) {
  report(cause);
  failure_ = std::move(cause);
  if (!settings_.shrink) co_return false;
  const auto [e, survivors] = co_await world_.shrink(asio::as_tuple);
  if (e) report(e);
  // The clients are rank 0's, so a group without it has nothing to serve.
  if (e || survivors.members().front() != 0) co_return false;
  adopt(survivors, co_await load_shard(survivors));
  failure_ = {};
  co_return true;
}

asio::awaitable<void> engine::watch() {
  for (bool working = true; working;) {
    std::variant<convene::error, convene::join_request> event;
    if (settings_.join_port == 0) {
      event = co_await world_.failed();
    } else {
      event = co_await (world_.failed(asio::use_awaitable) || door_.accept(asio::use_awaitable));
    }
    if (event.index() == 0) {
      working = co_await recover(std::get<0>(event));
    } else {
      co_await admit(std::get<1>(std::move(event)));
    }
  }
}

/// Requests go on in the old world until the new one is ready, and if the admit fails.
asio::awaitable<void> engine::admit(convene::join_request request) {
  if (const std::string own = describe(settings_.model); request.note() != own)
    co_return request.decline("the server has " + own);
  announce({.kind = job::admit});
  const auto [e, grown] =
      co_await world_.admit(std::move(request), 0, {.timeout = admit_timeout}, asio::as_tuple);
  if (e) co_return report(e);
  const shared_shard weights = co_await load_shard(grown);
  announce({.kind = job::move_on});
  adopt(grown, weights);
}

/// Adopts the new world and returns true, if the admit has succeeded. It has on all ranks or none.
asio::awaitable<bool> engine::move_on(convene::pending<convene::communicator> admitting) {
  const auto [e, grown] = co_await admitting.wait(asio::as_tuple);
  if (!e) adopt(grown, co_await load_shard(grown));
  co_return !e;
}

asio::awaitable<void> engine::lead() {
  co_await (watch() || stop_.async_wait(asio::as_tuple(asio::use_awaitable)));
  door_.close();
  // A group that is broken for good stays up, to say why.
  co_await stop_.async_wait(asio::as_tuple);
}

asio::awaitable<void> engine::follow() try {
  convene::pending<convene::communicator> admitting;
  for (bool working = true; working;) {
    order given;
    const auto [e] = co_await world_.broadcast(bytes_of(given), 0, {.timeout = convene::forever},
                                               asio::as_tuple);
    if (admitting && (e || given.kind == job::move_on)) {
      const bool has_moved = co_await move_on(std::exchange(admitting, {}));
      if (has_moved) continue;
    }
    if (e) {
      working = co_await recover(e);
    } else if (given.kind == job::admit) {
      admitting = world_.admit({}, 0, {.timeout = convene::forever}, convene::eager);
    } else if (given.kind == job::move_on) {
      fail(errc::peer_lost, "the other ranks have gone on in a world that has lost this one");
    } else if (given.kind == job::exit) {
      working = false;
    } else {
      // If it throws, the lane is dropped, which fails the request on the other ranks.
      asio::co_spawn(world_.get_executor(), obey(world_.lane(given.lane), weights_, given),
                     asio::detached);
    }
  }
} catch (...) {
  // A rank that merely left would not break the group, and rank 0 would still look healthy.
  world_.abort();
  throw;
}

void engine::ask_to_stop() {
  if (std::exchange(stopping_, true)) return;
  stop_.expires_at(asio::steady_timer::time_point::min());
  stop_lane_.abort();
}

asio::awaitable<void> engine::close() {
  if (leads()) announce({.kind = job::exit});
  const auto [e] = co_await world_.close({.timeout = settings_.drain_timeout}, asio::as_tuple);
  if (!e) co_return;
  // A stuck rank has yet to take some orders, which would keep this process alive.
  report(e);
  world_.abort();
}

/// An order is never cancelled: every rank must open the lane, if only to find it aborted.
void engine::announce(const order& given) {
  const auto copy = std::make_shared<order>(given);
  world_.broadcast(bytes_of(*copy), 0, {.timeout = convene::forever},
                   [this, copy](const convene::error&) { --undelivered_; });
  ++undelivered_;
}

convene::communicator engine::open_lane(job kind, std::size_t bytes) {
  if (failure_) throw convene::exception(failure_);
  if (undelivered_ >= max_undelivered) fail(errc::limit_exceeded, "a rank is too far behind");
  announce({.lane = ++last_lane_, .kind = kind, .bytes = bytes});
  return world_.lane(last_lane_);
}

asio::awaitable<void> engine::obey(convene::communicator lane, shared_shard weights, order given) {
  if (given.kind == job::census) {
    counters mine = counters_;
    co_await lane.gather(bytes_of(mine), {}, 0, asio::as_tuple);
  } else {
    std::string text(given.bytes, '\0');
    std::vector<std::int32_t> tokens;
    co_await infer(lane, weights, text, tokens);
  }
}

asio::awaitable<std::vector<std::int32_t>> engine::embed(std::string text) {
  if (counters_.running >= settings_.max_requests) {
    fail(errc::limit_exceeded, "too many requests are running");
  }
  const convene::communicator lane = open_lane(job::embed, text.size());
  std::vector<std::int32_t> tokens;
  const convene::error e = co_await infer(lane, weights_, text, tokens);
  if (e) throw convene::exception(e);
  co_return co_await on_pool(pool_, [&] { return model::sum_tokens(tokens); });
}

asio::awaitable<std::vector<counters>> engine::census() {
  const convene::communicator lane = open_lane(job::census, 0);
  counters mine = counters_;
  std::vector<counters> all(static_cast<std::size_t>(lane.size()));
  co_await lane.gather(bytes_of(mine), std::as_writable_bytes(std::span(all)), 0,
                       {.timeout = settings_.request_timeout});
  co_return all;
}

/// One request, on any rank. A rank where it fails aborts the lane. The others, which are waiting
/// for `failed()`, cancel their work even if it is far from its next collective.
asio::awaitable<convene::error> engine::infer(convene::communicator lane, shared_shard weights,
                                              std::string& text,
                                              std::vector<std::int32_t>& tokens) {
  const convene::options deadline{.timeout = lane.rank() == 0 ? settings_.request_timeout
                                                              : convene::forever};
  ++counters_.running;
  const auto first = co_await (forward(lane, weights, text, tokens) ||
                               lane.failed(deadline, asio::as_tuple(asio::use_awaitable)));
  --counters_.running;

  convene::error e;
  if (first.index() == 0) {
    e = std::get<0>(first);
  } else {
    const auto& [interruption, cause] = std::get<1>(first);
    e = interruption ? interruption : cause;
  }
  if (!e) {
    ++counters_.completed;
    co_return e;
  }
  lane.abort();
  const bool on_purpose = e == errc::cancelled || e == errc::aborted || e == errc::timed_out;
  ++(on_purpose ? counters_.cancelled : counters_.failed);
  co_return e;
}

/// It returns its errors, since `||` would wait for the other side if it threw them.
asio::awaitable<convene::error> engine::forward(convene::communicator lane, shared_shard weights,
                                                std::string& text,
                                                std::vector<std::int32_t>& tokens) try {
  co_await lane.broadcast(text, 0);
  tokens = co_await on_pool(pool_, [&] { return weights->tokenize(text); });

  // Short slices let a cancellation in, and keep a long text from holding up the short ones.
  const std::size_t most = weights->tokens_per_slice() * model::width;
  for (std::size_t layer = 0; layer < weights->layers(); ++layer) {
    for (std::size_t at = 0; at < tokens.size(); at += most) {
      const auto slice = std::span(tokens).subspan(at, std::min(most, tokens.size() - at));
      co_await on_pool(pool_, [&] { weights->apply(layer, slice); });
      counters_.tokens += slice.size() / model::width;
    }
    co_await lane.all_reduce(tokens, tokens);
  }
  co_return convene::error();
} catch (const convene::exception& e) {
  co_return e.error();
} catch (const std::bad_alloc&) {
  co_return convene::error(errc::limit_exceeded, "out of memory");
}

}  // namespace server
