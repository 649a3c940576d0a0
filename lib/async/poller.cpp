#include "async/poller.hpp"

#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <asio/execution/context.hpp>
#include <asio/post.hpp>

namespace convene::async {
namespace {

using namespace std::chrono_literals;

// With the last step's overrun, a time slice holds the thread for about 200 µs.
constexpr auto time_slice_length = 150us;
// The length while `count_other_work` counts any tasks. A task needs several handlers for each
// step, and each handler waits for a time slice to end.
constexpr auto shared_slice_length = 25us;

// A time slice that is idle this long gives other handlers the thread. Resuming costs under 1 µs.
constexpr auto idle_slice_length = 10us;
// Waking from sleep costs about 12 µs, so a deadline that is nearer than this is polled for.
constexpr auto shortest_sleep = 20us;
// Reading the clock costs more than a poll that finds nothing.
constexpr int polls_per_clock_read = 8;
// How long a batch of handlers may hold back its output: that of a few system calls.
constexpr auto longest_cork = 20us;
// Poll after this many handlers, or a chain of operations that end at once would starve the rest.
constexpr int max_handlers_in_a_row = 32;

/// The time within one time slice. Reading the clock takes a tenth as long as a small operation, so
/// while handlers keep being very short it is read only after every few.
class slice_clock {
 public:
  /// The time at the last read.
  core::time_point now() const noexcept { return now_; }
  std::chrono::nanoseconds elapsed() const noexcept { return now_ - start_; }

  core::time_point read() noexcept {
    const core::time_point before = std::exchange(now_, core::clock::now());
    if (now_ - before > short_handler * (handlers_ + 1)) {
      short_handlers_ = 0;
    } else {
      short_handlers_ += handlers_;
    }
    handlers_ = 0;
    return now_;
  }

  void count_handler() noexcept {
    if (++handlers_ == handlers_per_read || short_handlers_ < 2 * handlers_per_read) read();
  }

 private:
  static constexpr auto short_handler = 1us;
  static constexpr int handlers_per_read = 4;

  const core::time_point start_ = core::clock::now();
  core::time_point now_ = start_;
  int handlers_ = 0;        // Since the last read.
  int short_handlers_ = 0;  // In a row, up to the last read.
};

}  // namespace

/// Stops a context's pollers when the context is destroyed. This service is created after Asio's
/// reactor and so shut down before it, while the coroutines that own the buffers still exist.
class poller::service final : public asio::execution_context::service {
 public:
  static inline asio::execution_context::id id;

  explicit service(asio::execution_context& context) : asio::execution_context::service(context) {}

  void add(poller& p) {
    const std::lock_guard lock(mutex_);
    pollers_.emplace(&p, p.weak_from_this());
  }

  void remove(poller& p) {
    const std::lock_guard lock(mutex_);
    pollers_.erase(&p);
  }

 private:
  void shutdown() override {
    std::vector<std::shared_ptr<poller>> alive;
    {
      const std::lock_guard lock(mutex_);
      for (const auto& entry : pollers_) {
        if (auto p = entry.second.lock()) alive.push_back(std::move(p));
      }
    }
    std::vector<detail::completion*> handlers;
    for (const auto& p : alive) {
      p->submit_and_wait([&] {
        p->stopped_.store(true, std::memory_order_release);
        if (!p->try_step([&] { p->stop(); })) p->stop();
        p->sleeper.shut_down();
        p->executor_ = nullptr;
        p->service_ = nullptr;
        p->last_finished_ = nullptr;
        handlers.push_back(std::exchange(p->first_finished_, nullptr));
      });
    }
    for (detail::completion* handler : handlers) {
      while (handler != nullptr) std::exchange(handler, handler->next)->destroy();
    }
  }

  std::mutex mutex_;
  std::unordered_map<poller*, std::weak_ptr<poller>> pollers_;
};

poller::poller(const asio::any_io_executor& executor)
    : sleeper(*this, executor,
              [this](sleeper::wakeup ended) {
                resume([this, ended] {
                  sleeper.acknowledge(ended);
                  // Unlike `mark_active`, this does not restart the spinning.
                  if (ended.is_timer && std::exchange(asleep_, false)) wake();
                });
              }),
      executor_(executor) {}

poller::~poller() {
  if (service_ != nullptr) service_->remove(*this);
}

void poller::attach(std::chrono::nanoseconds spin) {
  spin_ = core::spin_policy(spin);
  spins_ = spin > 0ns;
  service_ = &asio::use_service<service>(asio::query(executor_, asio::execution::context));
  service_->add(*this);
}

void poller::wait_for_holder(const std::function<void()>& work) {
  std::mutex mutex;
  std::condition_variable changed;
  bool done = false;
  submit([&] {
    try_step(work);
    const std::lock_guard lock(mutex);
    done = true;
    changed.notify_one();
  });
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return done; });
}

/// Every Asio handler of the poller calls this, to run a time slice. `reset` runs first, under the
/// lock, and records that the handler is no longer outstanding.
template <class Reset>
void poller::resume(Reset reset) {
  if (is_inherited()) return;
  if (!lock_.try_lock()) {
    submit(std::move(reset));  // The holder posts a time slice if one is needed.
    return;
  }
  reset();
  run_time_slice();
}

/// The caller has taken the lock, and this function releases it.
void poller::run_time_slice() {
  unlocker held{this};
  if (stopped() || (first_finished_ == nullptr && !busy())) return;
  if (asleep_) mark_active();
  slice_clock time;
  if (std::exchange(active_, false)) last_progress_ = time.now();
  try_step([&] { tick(time.now()); });

  const auto has_other_work = [this] { return other_work_.load(std::memory_order_relaxed) > 0; };
  core::time_point uncorked = time.now();
  bool has_progressed = false;  // Since `last_progress_` was set.
  for (int idle_polls = 0;
       time.elapsed() < (has_other_work() ? shared_slice_length : time_slice_length);) {
    if (first_finished_ != nullptr) {
      if (++handlers_since_poll_ > max_handlers_in_a_row) {
        handlers_since_poll_ = 0;
        try_poll();
      }
      if (batch_thread_ == std::thread::id()) uncorked = time.now();
      held.self = nullptr;
      if (!call_next_handler()) return;
      held.self = this;
      has_progressed = true;
      if (first_finished_ == nullptr) end_batch();
      if (first_finished_ == nullptr && !busy()) break;
      time.count_handler();
      if (time.now() - uncorked >= longest_cork) end_batch();
    } else if (lock_.run_deferred() || try_poll()) {
      handlers_since_poll_ = 0;
      has_progressed = true;
      if (first_finished_ == nullptr) time.read();  // A handler need not wait for the clock.
    } else {
      const bool is_fresh = spin_.is_fresh(has_progressed ? 0ns : time.now() - last_progress_);
      if (++idle_polls < polls_per_clock_read && is_fresh) continue;
      idle_polls = 0;
      const core::time_point now = time.read();
      if (std::exchange(has_progressed, false)) last_progress_ = now;
      if (!idle_step(now) || has_other_work()) break;
      if (std::min(time.elapsed(), now - last_progress_) >= idle_slice_length) break;
    }
  }
  active_ = active_ || has_progressed;
  end_batch();
}

void poller::end_batch() noexcept {
  if (std::exchange(batch_thread_, {}) != std::thread::id()) try_step([this] { uncork(); });
}

bool poller::try_poll() noexcept {
  bool progress = true;
  try_step([&] { progress = poll(); });
  return progress;
}

/// Calls the oldest handler outside the lock. Returns true if this thread has the lock again.
/// `unlock` first posts a time slice for any remaining work, so that another thread can do that
/// work meanwhile, and so that it is not lost if the handler throws.
bool poller::call_next_handler() {
  detail::completion& finished = *std::exchange(first_finished_, first_finished_->next);
  if (first_finished_ == nullptr) {
    last_finished_ = nullptr;
  } else {
    batch_thread_ = std::this_thread::get_id();
  }
  unlock();
  finished.complete();
  if (!lock_.try_lock()) return false;
  // Another thread may have run a time slice meanwhile, and put the poller to sleep.
  if (!asleep_) return true;
  unlock();
  return false;
}

/// After a poll that found nothing: spins, yields or sleeps. Returns whether to poll again.
bool poller::idle_step(core::time_point now) {
  if (!busy()) return false;
  const core::spin_policy::step step = spin_.next(last_progress_, now);
  if (step == core::spin_policy::step::sleep &&
      (!spins_ || next_deadline() > now + shortest_sleep)) {
    if (!try_step([&] { sleep(now); })) mark_active();
    return false;
  }
  if (step != core::spin_policy::step::poll) spin_.yield(now);
  return true;
}

/// Ends any sleep, and restarts the period of spinning.
void poller::mark_active() {
  active_ = true;
  if (std::exchange(asleep_, false)) wake();
}

void poller::sleep(core::time_point now) {
  if (!prepare_to_sleep(now)) {
    wake();
    return;
  }
  asleep_ = true;
  sleeper.wait_for_descriptors();
  sleeper.set_timer(next_deadline());
}

/// Runs the deferred work, and then releases the lock. In between, it makes sure that a busy poller
/// has a time slice posted or a wait in the reactor, and that an idle one leaves `run()` no work.
void poller::unlock() {
  do {
    if (lock_.run_deferred()) mark_active();
    if (stopped() || asleep_ || slice_posted_) continue;
    if (first_finished_ == nullptr && !busy()) {
      sleeper.cancel_waits();
      continue;
    }
    if (first_finished_ == nullptr && !needs_polling() &&
        try_step([this] { sleeper.set_timer(next_deadline()); }))
      continue;
    post_time_slice();
  } while (!lock_.try_unlock());
}

void poller::post_time_slice() noexcept {
  const auto post = [this] {
    asio::post(executor_, [self = shared_from_this()] {
      self->resume([p = self.get()] { p->slice_posted_ = false; });
    });
  };
  slice_posted_ = true;
  // If posting throws, `fail` frees memory. The failed operations' handlers still need a slice.
  if (!try_step(post)) core::retry_allocation(post);
}

}  // namespace convene::async
