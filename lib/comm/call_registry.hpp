#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <convene/detail/comm_call.hpp>
#include <convene/observer.hpp>

#include "async/progress_loop.hpp"
#include "comm/comm_state.hpp"
#include "core/counter.hpp"
#include "observe/reporter.hpp"

namespace convene::comm {

class engine;

// These return a record with the fields that are known at initiation. Any thread may call them.
operation_record describe(const comm_state& comm, std::string_view name);
operation_record describe(const comm_state& comm, const detail::comm_call& call);

/// Lists one rank's calls, apart from `internal_call`s, and counts the user's. A call is listed
/// before its operation is allocated, so that it can be completed even if that allocation fails.
class call_registry {
 public:
  explicit call_registry(engine& owner) noexcept : engine_(owner) {}

  // Under the engine's lock.

  void add(detail::comm_call& call) noexcept {
    call.older = newest_;
    (newest_ != nullptr ? newest_->newer : oldest_) = &call;
    newest_ = &call;
    if (!call.args.internal) own_.started.add();
  }

  /// Removes `call` from the list, and queues its handler. Its `result` must have been set.
  void conclude(detail::comm_call& call) noexcept;

  /// Called when the engine has failed. Every call fails with `cause`, but `failed()` yields it.
  void fail_all(const error& cause) noexcept;

  // Any thread may call the rest.

  /// Includes in `pending` the operations of another loop of this rank, such as a plan's.
  void add_loop(std::weak_ptr<async::progress_loop> loop);

  /// These count a call that runs on a loop from `add_loop`.
  void count_external_start() noexcept { external_.started.add_atomically(); }
  void count_external_end(const error& outcome) noexcept;

  counters totals() const noexcept;
  /// Returns the records of the `most` oldest operations. It blocks for each loop's lock.
  std::vector<operation_record> pending(std::size_t most);

 private:
  struct outcome_counts {
    /// Calls `add` with each counter that `outcome` adds to.
    template <class Add>
    void count_end(const error& outcome, Add add) noexcept;

    core::counter started;
    core::counter succeeded;
    core::counter failed;
    core::counter cancelled;
    core::counter timed_out;
  };

  engine& engine_;
  detail::comm_call* oldest_ = nullptr;
  detail::comm_call* newest_ = nullptr;
  outcome_counts own_;
  outcome_counts external_;
  std::mutex mutex_;  // Guards `loops_`.
  std::vector<std::weak_ptr<async::progress_loop>> loops_;
};

}  // namespace convene::comm
