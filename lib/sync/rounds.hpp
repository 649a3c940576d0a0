#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include <convene/tensor.hpp>

#include "sync/monitor.hpp"

namespace convene::sync {

/// One call's participation in a round.
struct party : core::sorted_hook {
  party(waiter& who, detail::arrival_call& arrival) noexcept : me(who), call(arrival) {}

  const detail::contribution& brought() const noexcept { return call.brought; }

  friend bool operator<(const party& a, const party& b) noexcept {
    return a.brought().party < b.brought().party;
  }

  waiter& me;
  detail::arrival_call& call;
  std::size_t index = 0;
};

struct round {
  round(std::uint64_t id, fifo_lock& lock) noexcept : key(id), ended(lock) {}

  const std::uint64_t key;
  core::sorted<party> present;  ///< By number, and then by arrival.
  int count = 0;                ///< The size of `present`.
  bool open = true;             ///< It takes more parties.
  bool over = false;
  error failure;
  wait_queue ended;  ///< A condition for each round, so that no round wakes another's parties.

  std::shared_ptr<const void> payload;
  tensor output;
  std::size_t progress = 0;
};

}  // namespace convene::sync

namespace convene::detail {

/// The one mechanism behind the barriers, which differ only in the four virtual functions.
class rounds : public sync::monitor {
 public:
  /// What the parties of a round are to each other.
  enum class party_kind { anonymous, numbered };

  template <class Kind>
  static std::shared_ptr<rounds> make(const asio::any_io_executor& executor, int parties) {
    std::shared_ptr<rounds> self = std::make_shared<Kind>(executor, parties);
    self->attach();
    return self;
  }

  // Any thread may call these.
  void start(arrival_call& call, const asio::cancellation_slot& slot);
  void abort(bool until_reset);
  int waiting() const noexcept { return waiting_.load(std::memory_order_relaxed); }
  bool broken() const noexcept { return broken_.load(); }

  const int parties;

 protected:
  rounds(const asio::any_io_executor& executor, std::string_view name, int count, party_kind kind,
         asio::cancellation_type cancellable_by);

  /// Why `r` must fail, now that it has `newcomer`.
  virtual error check(const sync::round& /*r*/, const sync::party& /*newcomer*/) const {
    return {};
  }

  /// What the last to arrive does, with the lock. Returns whether there is `work` to do.
  /// Throws `std::bad_alloc`.
  virtual bool act(sync::round& r) = 0;

  /// Does a slice of the work that `act` left, with `lock` released. Returns whether there is more.
  virtual bool work(sync::round& /*r*/) noexcept { return false; }

  /// Gives `reader` its result.
  virtual void read(const sync::round& r, sync::party& reader) const = 0;

 private:
  class membership;

  sync::task arrive_and_wait(sync::waiter& me, arrival_call& call, std::uint64_t generation);
  sync::round& open_round(std::uint64_t key);
  error check_arrival(const contribution& brought, std::uint64_t generation);
  error check_round(const sync::round& r, const sync::party& newcomer) const;
  bool trip(sync::round& r);
  void close(sync::round& r) noexcept;
  void conclude(sync::round& r, const error& failure);
  std::vector<int> missing(const sync::round& r) const;
  error cancellation_of(const sync::round& r, const sync::party& p) const;
  error within_round(std::uint64_t key, const error& cause) const;
  void count_waiting(int change) noexcept;
  void end_entry() override;

  const std::string_view name_;
  const party_kind party_kind_;
  std::unordered_map<std::uint64_t, sync::round*> open_;
  /// By key and party, oldest first: the errors of failed rounds, for those that had yet to come.
  std::multimap<std::pair<std::uint64_t, int>, error> late_errors_;
  /// An abort or a reset begins a new generation. Calls on a broken barrier have 0.
  std::uint64_t generation_ = 1;
  error last_reset_;
  bool aborted_ = false;
  std::atomic<int> waiting_{0};
  std::atomic<bool> broken_{false};  // The copy of `aborted_` for any thread, which is set sooner.
};

}  // namespace convene::detail
