// The distributed part: rank 0 announces each request, and all ranks run it on a lane of its own.
// Use it from the one thread that runs the communicator's executor.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <convene/convene.hpp>

#include "model.hpp"
#include "options.hpp"

namespace server {

/// What one rank has done.
struct counters {
  std::uint64_t pid = 0;
  std::uint64_t running = 0;
  std::uint64_t completed = 0;
  std::uint64_t cancelled = 0;  ///< By a hang-up or a timeout.
  std::uint64_t failed = 0;
  std::uint64_t tokens = 0;  ///< That have been through a layer, counted as the work goes.
};

/// Connects as the environment says, or with `options::join` joins a server that is running.
asio::awaitable<convene::communicator> enter_world(options settings);

class engine {
 public:
  engine(convene::communicator world, const options& settings);

  /// Loads the weights. Ranks that start together wait until all have.
  asio::awaitable<void> start();

  /// On rank 0: mends the group and takes new ranks in, until some rank is asked to stop.
  asio::awaitable<void> lead();

  /// On the others: does this rank's share of each request, until rank 0 closes or the group fails.
  asio::awaitable<void> follow();

  /// On any rank: ends `lead`. The others follow on, so that rank 0 can finish its requests.
  void ask_to_stop();

  /// On rank 0 it ends the others' `follow`.
  asio::awaitable<void> close();

  /// On rank 0: runs the model. Cancelling it stops the work on every rank.
  /// Throws `convene::exception`: `limit_exceeded` if it is too busy, and `timed_out`, among
  /// others.
  asio::awaitable<std::vector<std::int32_t>> embed(std::string text);

  /// On rank 0: every rank's counters. It throws as `embed` does.
  asio::awaitable<std::vector<counters>> census();

  /// Why the group is broken, if it is.
  const convene::error& failure() const { return failure_; }
  bool leads() const { return world_.rank() == 0; }
  bool stopping() const { return stopping_; }
  int ranks() const { return world_.size(); }
  std::uint64_t running() const { return counters_.running; }

 private:
  enum class job : std::uint64_t { embed, census, admit, move_on, exit };
  struct order;
  using shared_shard = std::shared_ptr<const model::shard>;

  asio::awaitable<shared_shard> load_shard(convene::communicator world);
  void adopt(convene::communicator world, shared_shard weights);
  asio::awaitable<bool> recover(convene::error cause);
  asio::awaitable<void> watch();
  asio::awaitable<void> admit(convene::join_request request);
  asio::awaitable<bool> move_on(convene::pending<convene::communicator> admitting);
  void announce(const order& given);
  convene::communicator open_lane(job kind, std::size_t bytes);
  asio::awaitable<void> obey(convene::communicator lane, shared_shard weights, order given);
  asio::awaitable<convene::error> infer(convene::communicator lane, shared_shard weights,
                                        std::string& text, std::vector<std::int32_t>& tokens);
  asio::awaitable<convene::error> forward(convene::communicator lane, shared_shard weights,
                                          std::string& text, std::vector<std::int32_t>& tokens);

  options settings_;
  convene::communicator world_;
  convene::communicator stop_lane_;
  convene::acceptor door_;
  shared_shard weights_;
  asio::thread_pool pool_;
  asio::steady_timer stop_;  // It expires when `stopping_` is set.
  convene::error failure_;
  counters counters_;
  std::uint64_t last_lane_ = 0;
  std::size_t undelivered_ = 0;
  bool stopping_ = false;
};

}  // namespace server
