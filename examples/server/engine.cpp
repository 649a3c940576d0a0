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

}  // namespace

engine::engine(convene::communicator world, const options& settings)
    : settings_(settings),
      world_(std::move(world)),
      pool_(settings.threads),
      stop_(world_.get_executor(), asio::steady_timer::time_point::max()),
      counters_{.pid = static_cast<std::uint64_t>(getpid())} {}

asio::awaitable<void> engine::start() {
  co_await adopt(world_);
  // Ranks with different models would agree on every collective, and give wrong answers.
  std::vector<model::settings> models(static_cast<std::size_t>(world_.size()));
  co_await world_.all_gather(bytes_of(settings_.model), std::as_writable_bytes(std::span(models)));
  if (std::ranges::count(models, settings_.model) != world_.size()) {
    fail(errc::mismatch, "the ranks differ in --layers, --hidden or --seed");
  }
}

asio::awaitable<void> engine::adopt(convene::communicator world) {
  world_ = std::move(world);
  // Lane 0 carries nothing. Aborting it tells all ranks that one has been asked to stop.
  stop_lane_ = world_.lane(0);
  stop_lane_.failed([this](const convene::error&, const convene::error& cause) {
    if (cause == errc::aborted) ask_to_stop();
  });
  if (stopping_) stop_lane_.abort();

  weights_ = co_await on_pool(pool_, [this] {
    return std::make_shared<const model::shard>(settings_.model, world_.rank(), world_.size());
  });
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
  co_await adopt(survivors);
  failure_ = {};
  co_return true;
}

asio::awaitable<void> engine::watch() {
  for (bool working = true; working;) {
    const convene::error cause = co_await world_.failed();
    working = co_await recover(cause);
  }
}

asio::awaitable<void> engine::lead() {
  co_await (watch() || stop_.async_wait(asio::as_tuple(asio::use_awaitable)));
  // A group that is broken for good stays up, to say why.
  co_await stop_.async_wait(asio::as_tuple);
}

asio::awaitable<void> engine::follow() try {
  for (bool working = true; working;) {
    order given;
    const auto [e] = co_await world_.broadcast(bytes_of(given), 0, {.timeout = convene::forever},
                                               asio::as_tuple);
    if (e) {
      working = co_await recover(e);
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
  if (world_.rank() == 0) announce({.kind = job::exit});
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
