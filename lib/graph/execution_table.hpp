#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "graph/call_op.hpp"
#include "graph/schedule.hpp"

namespace convene::graphs {

/// Why a node has no value in an execution, and the index of the step at which that arose.
struct fault {
  explicit operator bool() const noexcept { return static_cast<bool>(cause); }

  /// Keeps the fault of the earlier step, since the other may be only its consequence.
  void merge(const fault& other) noexcept {
    if (other && (!cause || other.step < step)) *this = other;
  }

  error cause;
  std::uint64_t step = 0;
};

/// The part of a `runner` that holds this rank's live executions, with the values of their nodes.
///
/// A failure is a value. It takes the place of a tensor and flows on to the outputs, so every rank
/// goes through every step of every execution, whatever has gone wrong.
class execution_table {
 public:
  /// The value of one node in one execution.
  struct cell {
    /// Returns the tensor for one use. The last use moves it out of the cell.
    tensor take() { return --uses == 0 ? std::move(value) : value; }

    tensor value;
    fault failure;
    std::size_t uses = 0;  ///< How many calls of `take` are still to come.
    bool ready = false;    ///< `value` or `failure` has been set.
  };

  struct execution {
    std::vector<cell> cells;      ///< Indexed like `schedule::places`.
    std::size_t outstanding = 0;  ///< The actions, sends and receives that are left.
    std::size_t missing = 0;      ///< The outputs that have yet to come.
    call_op* caller = nullptr;    ///< On the driver, the `execute` call until it is decided.
    fault cancelled;              ///< Set if the execution has been cancelled.
  };

  execution_table(runner& owner, const schedule& share)
      : runner_(owner), schedule_(share), shapes_(share.places.size()) {}

  /// The live executions have the numbers from `oldest` up to, but not including, `next_number`.
  std::uint64_t oldest() const noexcept { return oldest_; }
  std::uint64_t next_number() const noexcept { return oldest_ + size(); }
  std::size_t size() const noexcept { return live_.size(); }

  /// Creates the execution, and any before it, if it is not yet live on this rank.
  execution& at(std::uint64_t number);

  /// On the driver: begins the next execution, with the call's input.
  void admit(call_op& c);

  /// Forgets the oldest executions that have nothing outstanding. Returns whether there were any.
  bool retire();

  /// Gives a node its value, which has come from another rank. That may start sends, and complete
  /// the execution's call. `produce` does the same for a node that this rank has made.
  void deliver(std::uint64_t number, std::size_t place, tensor&& value, const fault& failure);
  void produce(std::uint64_t number, std::size_t place, tensor&& value, fault failure);

  /// Takes the values at `places` into `values`. If any has failed, or `x` has been cancelled, it
  /// discards them and returns the earliest fault.
  fault take_all(execution& x, const std::vector<std::size_t>& places, std::vector<tensor>& values);

  /// Cancels an execution's running task here, and skips its later actions. It need not be live.
  void cancel(std::uint64_t number, const error& cause);

  /// The sorted ranks whose outputs a live execution is still waiting for.
  std::vector<int> missing_producers(std::uint64_t number);

  /// Discards every execution, when the plan has ended.
  void clear();

 private:
  void complete_call(execution& x);

  runner& runner_;
  const schedule& schedule_;
  std::deque<execution> live_;
  std::uint64_t oldest_ = 0;
  std::vector<std::vector<cell>> spare_;                  // Emptied vectors, to reuse their memory.
  std::set<std::uint64_t> cancelled_early_;               // Cancelled before they were live here.
  std::vector<std::optional<const_tensor_view>> shapes_;  // By place, the layouts of static nodes.
};

}  // namespace convene::graphs
