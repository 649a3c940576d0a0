#include "sync/rounds.hpp"

#include <algorithm>

namespace convene::detail {
namespace {

// A failure or a timeout lists every absent party in one step of the loop, which must stay short.
constexpr int max_numbered_parties = 4096;

// What a call that starts on a broken barrier has as its generation. It never equals the barrier's.
constexpr std::uint64_t no_generation = 0;

/// Releases the lock when a task ends, like `std::lock_guard` with `std::adopt_lock`.
class holder {
 public:
  explicit holder(sync::fifo_lock& lock) noexcept : lock_(lock) {}
  holder(const holder&) = delete;
  ~holder() { lock_.release(); }

 private:
  sync::fifo_lock& lock_;
};

bool is_cancelled(const sync::party& p) noexcept { return static_cast<bool>(p.me.failure); }

}  // namespace

/// Joins the open round for a call's key, and leaves it on destruction, however the call ends. The
/// last party to leave frees the round.
class rounds::membership : public sync::party {
 public:
  membership(rounds& owner, sync::waiter& who, arrival_call& arrival)
      : party(who, arrival), round(owner.open_round(brought().key)), owner_(owner) {
    round.present.insert(round.present.end(), *this);
    ++round.count;
    owner_.count_waiting(1);
  }
  membership(const membership&) = delete;
  ~membership() {
    unlink();
    if (round.open) {
      owner_.count_waiting(-1);
    } else if (!round.over) {
      // A full round cannot go on without this party's input. Either `bad_alloc` has ended the
      // party's task, or the executor's context is being destroyed and nobody will see the error.
      owner_.conclude(round, core::out_of_memory());
    }
    if (--round.count > 0) return;
    owner_.close(round);
    delete &round;
  }

  sync::round& round;

 private:
  rounds& owner_;
};

/// One party's whole passage through the barrier. A cancellation or a timeout sets `me.failure`.
sync::task rounds::arrive_and_wait(sync::waiter& me, arrival_call& call, std::uint64_t generation) {
  // Arrive under the lock. An error here fails only this party, which has not joined a round.
  const bool locked = co_await lock.acquire(me);
  if (!locked) co_return within_round(call.brought.key, me.failure);
  const holder guard(lock);
  if (const error cause = check_arrival(call.brought, generation)) co_return cause;

  membership mine(*this, me, call);
  sync::round& r = mine.round;
  if (const error cause = check_round(r, mine)) {
    fail_open_round(r, within_round(r.key, cause));
  } else if (r.count == parties) {
    // This is the last party, so it computes the result and then notifies the others.
    bool needs_work = trip(r);
    if (needs_work) {
      // A long reduction runs in slices without the lock, so that other rounds make progress. It
      // stops once any party is cancelled, since that party's input may already have been freed.
      lock.release();
      while (needs_work && !r.over && std::ranges::none_of(r.present, is_cancelled)) {
        needs_work = work(r);
        if (needs_work) co_await yield(me);
      }
      co_await lock.reacquire(me);
    }
    if (!needs_work) conclude(r, {});
  }

  // No loop is needed: only `conclude` notifies, so this wait ends with `r.over` or `me.failure`.
  if (!r.over && !me.failure) co_await r.ended.wait(me);

  // Once the round is over, a cancellation is too late. Before that, an open round continues
  // without the cancelled party, but a full one fails for all, since the reduction needs its input.
  if (!r.over && r.open) co_return cancellation_of(r, mine);
  if (!r.over) conclude(r, cancellation_of(r, mine));

  // Read the result. Returning destroys `mine`, which frees the round after its last reader.
  if (!r.failure) read(r, mine);
  co_return r.failure;
}

rounds::rounds(const asio::any_io_executor& executor, std::string_view name, int count,
               party_kind kind, asio::cancellation_type cancellable_by)
    : monitor(executor, cancellable_by), parties(count), name_(name), party_kind_(kind) {
  if (count < 1)
    core::raise(errc::invalid_argument, "{}: it needs at least 1 party, not {}", name, count);
  if (kind == party_kind::numbered && count > max_numbered_parties) {
    core::raise(errc::limit_exceeded, "{}: it may have at most {} parties, not {}", name,
                max_numbered_parties, count);
  }
}

void rounds::start(arrival_call& call, const asio::cancellation_slot& slot) {
  start_waiter(call, slot, [this, &call](sync::waiter& me) {
    return arrive_and_wait(me, call, aborted_ ? no_generation : generation_);
  });
}

/// Fails the open rounds, and the calls that have yet to join one. A full round is left to finish.
void rounds::abort(bool until_reset) {
  broken_ = until_reset;  // At once, since the entry may run after this function has returned.
  enter([this, until_reset] {
    broken_ = aborted_ = until_reset;  // Again, in case an abort and a reset have raced.
    ++generation_;
    late_errors_.clear();
    try {
      last_reset_ =
          core::failure(errc::aborted, "{}: it was {}", name_, until_reset ? "aborted" : "reset");
    } catch (const std::bad_alloc&) {
      last_reset_ = core::out_of_memory();
    }
    while (!open_.empty()) conclude(*open_.begin()->second, last_reset_);
  });
}

/// Runs the waiters that are queued for `lock`, which is free, since no barrier's task holds it
/// while suspended. So a call or a cancellation takes effect before the next one begins, unless
/// very many waiters are queued: the bound keeps an entry short, and `poll` runs the rest.
void rounds::end_entry() {
  for (int count = 0; count < 64 && hand_over(); ++count) continue;
}

/// Finds or creates the open round for `key`. The caller must join it, or a new round would leak.
sync::round& rounds::open_round(std::uint64_t key) {
  if (const auto found = open_.find(key); found != open_.end()) return *found->second;
  auto fresh = std::make_unique<sync::round>(key, lock);
  open_.emplace(key, fresh.get());
  return *fresh.release();
}

/// Returns the error, if any, that keeps a party from joining: a broken barrier, a reset since the
/// call began, a bad party number, or the failure of a round that it missed, which it gets once.
error rounds::check_arrival(const contribution& brought, std::uint64_t generation) {
  if (generation != generation_) return last_reset_;
  if (brought.party < 0 || brought.party >= parties) {
    return core::failure(errc::invalid_argument, "{}: the party is {}, but the parties are 0 to {}",
                         name_, brought.party, parties - 1);
  }
  const std::pair late_party(brought.key, brought.party);
  const auto found = late_errors_.lower_bound(late_party);
  if (found == late_errors_.end() || found->first != late_party) return {};
  return std::move(late_errors_.extract(found).mapped());
}

error rounds::check_round(const sync::round& r, const sync::party& newcomer) const {
  const int number = newcomer.brought().party;
  if (party_kind_ == party_kind::numbered && r.present.count(newcomer) > 1)
    return error(errc::invalid_argument, fmt::format("party {} came twice", number), {number});
  return check(r, newcomer);
}

/// Closes a full round and calls `act`. Returns whether there is `work` to do.
bool rounds::trip(sync::round& r) {
  close(r);
  try {
    return act(r);
  } catch (const std::bad_alloc&) {
    conclude(r, within_round(r.key, core::to_error(std::current_exception())));
    return false;
  }
}

/// Closes `r` to more parties, which frees its key for the next round.
void rounds::close(sync::round& r) noexcept {
  if (!std::exchange(r.open, false)) return;
  open_.erase(r.key);
  count_waiting(-r.count);
}

/// Ends `r` with `failure`, or with success if that is empty, and notifies all its parties. Only
/// the first call has any effect.
void rounds::conclude(sync::round& r, const error& failure) noexcept {
  if (std::exchange(r.over, true)) return;
  r.failure = failure;
  close(r);
  r.ended.notify_all();
}

/// Fails `r`, and keeps the error for its absent parties. Otherwise they would wait alone in a new
/// round, or take the others' next round for their own. If this throws, nothing has changed.
void rounds::fail_open_round(sync::round& r, const error& failure) {
  decltype(late_errors_) owed;
  for (const int absent : missing(r)) owed.emplace(std::pair(r.key, absent), failure);
  late_errors_.merge(owed);
  conclude(r, failure);
}

/// The numbers of the parties that are not in `r`, in order.
std::vector<int> rounds::missing(const sync::round& r) const {
  std::vector<int> absent;
  int next = 0;
  for (const sync::party& p : r.present) {
    while (next < p.brought().party) absent.push_back(next++);
    next = p.brought().party + 1;
  }
  while (next < parties) absent.push_back(next++);
  return absent;
}

/// The error to report when `p` is cancelled or times out in `r`.
error rounds::cancellation_of(const sync::round& r, const sync::party& p) const {
  const error& cause = p.me.failure;
  std::string message(cause.message());
  std::vector<int> named;
  if (!r.open) {
    named = {p.brought().party};
    message = fmt::format("party {} left during the reduction: {}", named[0], message);
  } else if (cause == errc::timed_out && party_kind_ == party_kind::numbered) {
    named = missing(r);
    message += ", waiting for " + core::name_ranks(named, "party", "parties");
  } else if (cause == errc::timed_out) {
    message += fmt::format(", with {} of {} parties", r.count, parties);
  }
  return within_round(r.key, error(cause.code(), std::move(message), std::move(named)));
}

/// `cause`, with the barrier's name and any key before its message.
error rounds::within_round(std::uint64_t key, const error& cause) const {
  if (party_kind_ == party_kind::anonymous) return core::within(name_, cause);
  return core::within(fmt::format("{}, key {}", name_, key), cause);
}

void rounds::count_waiting(int change) noexcept {
  waiting_.store(waiting() + change, std::memory_order_relaxed);
}

const asio::any_io_executor& executor_of(const rounds& target) noexcept {
  return target.executor();
}

void start(rounds& target, arrival_call& call, const asio::cancellation_slot& slot) {
  target.start(call, slot);
}

}  // namespace convene::detail
