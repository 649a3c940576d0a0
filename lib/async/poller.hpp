#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include <asio/any_io_executor.hpp>

#include <convene/detail/completion.hpp>

#include "async/sleeper.hpp"
#include "core/clock.hpp"
#include "core/combining_lock.hpp"
#include "core/drop_scope.hpp"
#include "core/failure.hpp"
#include "core/fork.hpp"
#include "core/spin_policy.hpp"

namespace convene::async {

/// Drives non-blocking work on an Asio executor, and calls the handlers of the work that finishes.
///
/// It runs in time slices, each one posted handler of at most 200 µs. Without progress it spins
/// briefly, then sleeps in Asio's reactor. With nothing to wait for, it lets `run()` return.
///
/// One combining lock guards all state, including the derived class's, and the virtual functions
/// run under it. No handler is called under that lock or, until the poller has stopped, destroyed
/// under it. An exception under the lock goes to `fail`, never out of the executor's `run()`.
class poller : public std::enable_shared_from_this<poller> {
 public:
  poller(const poller&) = delete;
  poller& operator=(const poller&) = delete;
  virtual ~poller();

  /// Empty once the executor's context has been destroyed.
  const asio::any_io_executor& executor() const noexcept { return executor_; }

  /// Whether the executor's context has been destroyed.
  bool stopped() const noexcept { return stopped_.load(std::memory_order_acquire); }

  /// True in a forked child, if the parent made the poller and called `bind_to_process`. The poller
  /// then does nothing, and `submit` discards the work.
  bool is_inherited() const noexcept { return maker_ && maker_->is_inherited(); }

  /// From any thread, without waiting: runs `work` under the lock, at once if the lock is free, and
  /// otherwise on the thread that holds it. Work runs in the order of these calls.
  template <class Work>
  void submit(Work work) {
    if (is_inherited() || try_run(work)) return;
    auto for_holder = [this, later = std::move(work)]() mutable {
      const core::drop_scope own(false);  // The holder may be dropping some other `pending`.
      try_step(later);
    };
    if (lock_.defer(std::move(for_holder))) unlock();
  }

  /// As `submit`, but blocks until `work` has run. The caller must not hold the lock.
  template <class Work>
  void submit_and_wait(Work work) {
    if (!is_inherited() && !try_run(work)) wait_for_holder(std::ref(work));
  }

  /// Under the lock: queues a handler, to be called from a time slice.
  void complete(detail::completion& finished) noexcept {
    (last_finished_ != nullptr ? last_finished_->next : first_finished_) = &finished;
    last_finished_ = &finished;
  }

  /// Under the lock: returns true if this thread is in a handler that was queued with others, of
  /// which some have yet to run. Work may then hold its output back, to go with theirs at `uncork`.
  bool is_in_batch() const noexcept {
    return first_finished_ != nullptr && batch_thread_ == std::this_thread::get_id();
  }

  /// From any thread: adds `change` to the count of tasks that share the executor and run as many
  /// short handlers. While there are any, time slices are short, and an idle slice ends at once.
  void count_other_work(int change) noexcept {
    other_work_.fetch_add(change, std::memory_order_relaxed);
  }

 protected:
  explicit poller(const asio::any_io_executor& executor);

  /// Call once, when a `shared_ptr` owns the poller. Without progress, the poller will poll for
  /// `spin` before it sleeps, which pays only if its events come from other processes.
  void attach(std::chrono::nanoseconds spin = {});

  /// Call before `attach`, if a forked child would share the poller's sockets or memory.
  void bind_to_process() noexcept { maker_.emplace(); }

  /// Does a bounded step of work. Returns whether anything progressed.
  virtual bool poll() { return false; }

  /// Returns false if `poll` never has work. The poller then sets its timer without polling first.
  virtual bool needs_polling() const { return true; }

  /// Sends what has been held back while `is_in_batch`. A time slice calls it after a batch's last
  /// handler, every 20 µs before that, and when it ends.
  virtual void uncork() {}

  /// Handles what is due by `now`. Called at the start of each time slice.
  virtual void tick(core::time_point now) = 0;

  /// Returns whether there is anything to wait for. If not, only queued handlers get a time slice.
  virtual bool busy() const = 0;

  /// Returns when `tick` is next needed, which is the latest that a sleep may end.
  virtual core::time_point next_deadline() const = 0;

  /// Arranges for the next event to end a sleep. Returns false if there is work already.
  virtual bool prepare_to_sleep(core::time_point now) = 0;

  /// Called when a sleep ends, and after a `prepare_to_sleep` that returned false.
  virtual void wake() {}

  /// Called when the executor's context is destroyed. It must release all buffers, and pass every
  /// handler to `complete`. The poller then destroys those handlers without calling them.
  virtual void stop() = 0;

  /// Called when work under the lock has thrown `cause`, and so may be half done. Memory may have
  /// run out, so allocations here may fail too.
  virtual void fail(const error& cause) noexcept = 0;

  /// A derived class gives it the descriptors to watch, and gets wakers from it.
  async::sleeper sleeper;

 private:
  class service;

  struct unlocker {
    poller* self;
    ~unlocker() {
      if (self != nullptr) self->unlock();
    }
  };

  /// Runs `work`. If it throws, calls `fail` and returns false.
  template <class Work>
  bool try_step(Work&& work) noexcept {
    error cause;
    try {
      work();
      return true;
    } catch (...) {
      cause = core::to_error(std::current_exception());
    }
    fail(cause);  // Outside the `catch`, since `fail` may switch fibers.
    return false;
  }

  /// Runs `work` under the lock. Returns false, and does nothing, if the lock is taken.
  template <class Work>
  bool try_run(Work& work) {
    if (!lock_.try_lock()) return false;
    const unlocker held{this};
    mark_active();
    try_step(work);
    return true;
  }

  void wait_for_holder(const std::function<void()>& work);
  template <class Reset>
  void resume(Reset reset);
  void run_time_slice();
  bool try_poll() noexcept;
  bool call_next_handler();
  void end_batch() noexcept;
  bool idle_step(core::time_point now);
  void post_time_slice() noexcept;
  void mark_active();
  void sleep(core::time_point now);
  void unlock();

  asio::any_io_executor executor_;
  service* service_ = nullptr;
  std::optional<core::process_stamp> maker_;
  std::atomic<bool> stopped_{false};
  std::atomic<int> other_work_{0};
  core::combining_lock lock_;

  detail::completion* first_finished_ = nullptr;
  detail::completion* last_finished_ = nullptr;

  core::time_point last_progress_;
  std::thread::id batch_thread_;  // The thread that runs a batch of handlers, if any does.
  int handlers_since_poll_ = 0;
  core::spin_policy spin_;
  bool spins_ = false;
  bool slice_posted_ = false;
  bool asleep_ = false;
  bool active_ = false;  // The next time slice counts its spinning from its own start.
};

}  // namespace convene::async
