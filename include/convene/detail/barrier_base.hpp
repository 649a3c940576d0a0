#pragma once

#include <memory>
#include <utility>

#include <convene/detail/sync_calls.hpp>

namespace convene::detail {

/// What the three barriers have in common. Copies are the same barrier, and any thread may use
/// them. Their calls progress on the executor that the barrier was made with.
class barrier_base {
 public:
  using executor_type = asio::any_io_executor;

  // A move copies, so that no handle is ever empty.
  barrier_base(const barrier_base&) = default;
  barrier_base& operator=(const barrier_base&) = default;

  executor_type get_executor() const noexcept { return executor_of(*state_); }

  int parties() const noexcept;

  /// How many are waiting in rounds that are not yet full.
  int waiting() const noexcept;

  /// Whether it has been aborted, and not reset since.
  bool broken() const noexcept;

  /// Fails the parties that are waiting with `aborted`, and later ones too until `reset`. A round
  /// that is full already is left to end, so all the parties of a round have one outcome.
  void abort() const;

  /// Fails the parties that are waiting in the same way, and makes the barrier as good as new.
  void reset() const;

 protected:
  explicit barrier_base(std::shared_ptr<rounds> state) noexcept : state_(std::move(state)) {}
  ~barrier_base() = default;

  /// The initiation of a `wait` that yields a `Result`.
  template <class Result>
  initiation<rounds, arrival_call, Result> arrival() const noexcept {
    return initiation<rounds, arrival_call, Result>(state_);
  }

 private:
  std::shared_ptr<rounds> state_;
};

}  // namespace convene::detail
