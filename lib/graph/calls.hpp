#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <asio/cancellation_signal.hpp>

#include <convene/detail/plan_calls.hpp>

#include "comm/engine.hpp"

namespace convene::graphs {

struct call;

/// A write or a collective on the driver, which may be reading a call's input or a view of it.
struct input_use : core::hook<input_use> {
  /// Gives the operation's slot. `from` is null if the execution has no call here.
  asio::cancellation_slot begin(call* from) noexcept;

  call* owner = nullptr;
  asio::cancellation_signal cancellation;
};

/// A user's `execute`, `serve` or `close`, until it completes.
struct call : core::hook<call>, core::sorted_hook {
  friend bool operator<(const call& a, const call& b) noexcept { return a.deadline < b.deadline; }

  void cancel_uses(asio::cancellation_type type) {
    for (input_use& use : input_uses) use.cancellation.emit(type);
  }

  detail::plan_call* user = nullptr;
  std::size_t bytes = 0;  ///< Of its input, which its execution takes.
  core::time_point began;
  std::chrono::nanoseconds timeout{};
  core::time_point deadline;
  std::optional<std::uint64_t> execution;
  core::list<input_use, input_use> input_uses;
  bool decided = false;  ///< Its outcome is set. It completes once `input_uses` is empty.
  std::shared_ptr<call> self;
};

/// A plan's calls, by what they wait for and by their deadlines.
class call_table {
 public:
  using queue = core::list<call, call>;

  explicit call_table(comm::engine& engine) noexcept : engine_(engine) {}

  /// The new call is in no queue yet.
  call& add(detail::plan_call& user);

  void decide(call& c, const error& outcome);
  void decide_all(queue& q, const error& outcome);

  /// Completes every call now, even one whose input is still in use.
  void fail_all(const error& cause) noexcept;

  /// The operation of `use` has ended. This may complete a call that is decided.
  void end_use(input_use& use);

  bool empty() const noexcept { return all_.empty(); }
  bool has_executions() const noexcept { return !waiting.empty() || !running.empty(); }

  core::time_point next_deadline() const noexcept { return all_.begin()->deadline; }
  call* overdue(core::time_point now) noexcept;

  /// Oldest first.
  std::vector<const call*> oldest(std::size_t most) const;

  /// Forgets them all, for the caller to destroy.
  std::vector<detail::plan_call*> take_all();

  queue waiting;  ///< Executions that have yet to begin.
  queue running;
  queue serving;
  queue closing;

 private:
  static detail::plan_call& remove(call& c) noexcept;

  comm::engine& engine_;
  core::sorted<call> all_;
};

}  // namespace convene::graphs
