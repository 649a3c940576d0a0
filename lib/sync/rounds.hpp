#pragma once

// A barrier built on a lock and a condition, like asyncio's. A *round* is one meeting of all the
// *parties*, each of which takes part by one call to `wait`:
//
// 1. A party takes the lock and joins the open round for its key, which the first party creates.
// 2. If the round is not yet full, the party waits on the round's condition.
// 3. The last party to arrive closes the round, computes its result, and notifies all the others.
// 4. Each party reads the result, and the last to do so frees the round.
//
// `rounds::arrive_and_wait` is those four steps. Unlike asyncio's barrier it has no draining phase:
// each round is a separate object, so the next can fill while the parties of this one still read.
// The lock is not for threads, which the monitor excludes. Its queue puts arrivals and notified
// parties in one order, and lets a large round's parties resume a few at a time.

#include <map>
#include <memory>
#include <unordered_map>

#include <convene/tensor.hpp>

#include "sync/monitor.hpp"

namespace convene::sync {

/// One call in a round. It lives in the frame of that call's coroutine.
struct party : core::sorted_hook {
  party(waiter& who, detail::arrival_call& arrival) noexcept : me(who), call(arrival) {}

  const detail::contribution& brought() const noexcept { return call.brought; }

  friend bool operator<(const party& a, const party& b) noexcept {
    return a.brought().party < b.brought().party;
  }

  waiter& me;
  detail::arrival_call& call;
  std::size_t index = 0;  ///< The result of a plain `barrier`: the position in order of arrival.
};

/// The state that the parties of one round share, and own together. A round is first open, then
/// closed while its result is computed, and then over.
struct round {
  round(std::uint64_t id, fifo_lock& lock) noexcept : key(id), ended(lock) {}

  const std::uint64_t key;      ///< Always 0 in a plain `barrier`.
  core::sorted<party> present;  ///< Sorted by party number, and then by arrival.
  int count = 0;                ///< The size of `present`, and so the round's reference count.
  bool open = true;             ///< New arrivals with this key join this round.
  bool over = false;            ///< The outcome is decided, and is the same for all the parties.
  error failure;                ///< That outcome; empty for success.
  wait_queue ended;             ///< The condition for `over`, so it wakes no other round's parties.

  std::shared_ptr<const void> payload;  ///< The result of a `keyed_barrier`.
  tensor output;                        ///< The result of a `reduce_barrier`.
  std::size_t progress = 0;             ///< How many elements of `output` have been computed.
};

}  // namespace convene::sync

namespace convene::detail {

/// The state that the handles of one barrier share. The three barriers, in `barriers.cpp`, derive
/// from it. All but the public functions run under the loop lock.
class rounds : public sync::monitor {
 public:
  /// Numbered parties are 0 to `parties - 1`, and each comes once. Anonymous ones are only counted.
  enum class party_kind { anonymous, numbered };

  template <class Kind>
  static std::shared_ptr<rounds> make(const asio::any_io_executor& executor, int parties) {
    std::shared_ptr<rounds> self = std::make_shared<Kind>(executor, parties);
    self->attach();
    return self;
  }

  // Any thread may call these. `start` takes ownership of `call`; `abort(false)` is `reset`.
  void start(arrival_call& call, const asio::cancellation_slot& slot);
  void abort(bool until_reset);
  int waiting() const noexcept { return waiting_.load(std::memory_order_relaxed); }
  bool broken() const noexcept { return broken_.load(); }

  const int parties;

 protected:
  rounds(const asio::any_io_executor& executor, std::string_view name, int count, party_kind kind,
         asio::cancellation_type cancellable_by);

  /// Called after `newcomer` has joined `r`. An error that it returns fails the whole round.
  virtual error check(const sync::round& /*r*/, const sync::party& /*newcomer*/) const {
    return {};
  }

  /// Called by the last party to arrive, holding `lock`, to compute the result. Returns true
  /// if that takes long, and is left to `work`. May throw `std::bad_alloc`, which fails the round.
  virtual bool act(sync::round& r) = 0;

  /// Computes a slice of the result, with `lock` released. Returns whether there is more to do.
  virtual bool work(sync::round& /*r*/) noexcept { return false; }

  /// Called by each party of a round that has succeeded, to copy the result to its call.
  virtual void read(const sync::round& r, sync::party& reader) const = 0;

 private:
  class membership;

  sync::task arrive_and_wait(sync::waiter& me, arrival_call& call, std::uint64_t generation);
  sync::round& open_round(std::uint64_t key);
  error check_arrival(const contribution& brought, std::uint64_t generation);
  error check_round(const sync::round& r, const sync::party& newcomer) const;
  bool trip(sync::round& r);
  void close(sync::round& r) noexcept;
  void conclude(sync::round& r, const error& failure) noexcept;
  void fail_open_round(sync::round& r, const error& failure);
  std::vector<int> missing(const sync::round& r) const;
  error cancellation_of(const sync::round& r, const sync::party& p) const;
  error within_round(std::uint64_t key, const error& cause) const;
  void count_waiting(int change) noexcept;
  void end_entry() override;

  const std::string_view name_;
  const party_kind party_kind_;
  std::unordered_map<std::uint64_t, sync::round*> open_;  ///< The open rounds, by key; not owned.
  /// The errors of failed rounds, kept for the parties that had not arrived. They are sorted by key
  /// and party number, and then oldest first.
  std::multimap<std::pair<std::uint64_t, int>, error> late_errors_;
  /// Incremented by each abort and reset. A call copies it on starting, and fails with
  /// `last_reset_` if its copy differs by the time it has `lock`.
  std::uint64_t generation_ = 1;
  error last_reset_;
  bool aborted_ = false;
  std::atomic<int> waiting_{0};
  std::atomic<bool> broken_{false};  ///< A copy of `aborted_` that any thread may read.
};

}  // namespace convene::detail
