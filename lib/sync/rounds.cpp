#include "sync/rounds.hpp"

#include <algorithm>

namespace convene::detail {
namespace {

// A failure or a timeout takes a step for each absent party.
constexpr int max_numbered_parties = 4096;

/// Releases the lock when a task ends.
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

/// Keeps a party in the open round of its key. The last to leave frees the round.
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
    if (round.open) owner_.count_waiting(-1);
    if (--round.count > 0) return;
    owner_.close(round);
    delete &round;
  }

  sync::round& round;

 private:
  rounds& owner_;
};

sync::task rounds::arrive_and_wait(sync::waiter& me, arrival_call& call, std::uint64_t generation) {
  const bool locked = co_await lock.acquire(me);
  if (!locked) co_return within_round(call.brought.key, me.failure);
  const holder guard(lock);
  if (const error cause = check_arrival(call.brought, generation)) co_return cause;

  membership mine(*this, me, call);
  sync::round& r = mine.round;
  if (const error cause = check_round(r, mine)) {
    conclude(r, within_round(r.key, cause));
  } else if (r.count == parties) {
    bool unfinished = trip(r);
    if (unfinished) {
      lock.release();
      // A cancelled party's input may be gone already.
      while (!r.over && std::ranges::none_of(r.present, is_cancelled) && (unfinished = work(r)))
        co_await yield(me);
      co_await lock.reacquire(me);
    }
    if (!unfinished) conclude(r, {});
  }

  if (!r.over && !me.failure) co_await r.ended.wait(me);

  if (!r.over && r.open) co_return cancellation_of(r, mine);  // Only this party fails.
  if (!r.over) conclude(r, cancellation_of(r, mine));  // The round is full, so all of them fail.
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
    return arrive_and_wait(me, call, aborted_ ? 0 : generation_);
  });
}

void rounds::abort(bool until_reset) {
  broken_ = until_reset;
  enter([this, until_reset] {
    broken_ = aborted_ = until_reset;  // Again, in case another thread's call crossed this one.
    ++generation_;
    last_reset_ =
        core::failure(errc::aborted, "{}: it was {}", name_, until_reset ? "aborted" : "reset");
    late_errors_.clear();
    while (!open_.empty()) {
      sync::round& r = *open_.begin()->second;
      close(r);
      conclude(r, last_reset_);
    }
  });
}

/// No task keeps the lock while it waits, so the lock's queue can be served now. Then a call takes
/// effect before the next, unless very many are released at once.
void rounds::end_entry() {
  for (int count = 0; count < 64 && hand_over(); ++count) continue;
}

sync::round& rounds::open_round(std::uint64_t key) {
  if (const auto found = open_.find(key); found != open_.end()) return *found->second;
  auto fresh = std::make_unique<sync::round>(key, lock);
  open_.emplace(key, fresh.get());
  return *fresh.release();
}

/// Why a party may not join a round. `generation` is as it was when the call began.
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

/// Closes a full round and acts on it. Returns whether there is `work` to do.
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

void rounds::conclude(sync::round& r, const error& failure) {
  if (std::exchange(r.over, true)) return;
  r.failure = failure;
  r.ended.notify_all();
  if (!r.open) return;
  close(r);
  // Absent parties fail too, or they would wait alone in a new round, or join the others' next.
  for (const int absent : missing(r)) late_errors_.emplace(std::pair(r.key, absent), failure);
}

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
