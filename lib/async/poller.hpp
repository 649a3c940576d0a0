#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include <asio/any_io_executor.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>

#include <convene/detail/completion.hpp>

#include "core/clock.hpp"
#include "core/combining_lock.hpp"
#include "core/drop_scope.hpp"
#include "core/failure.hpp"
#include "core/fork.hpp"
#include "core/spin_policy.hpp"

namespace convene::async {

/// Drives non-blocking work on an Asio executor, and calls the handlers of what has finished.
///
/// It runs in time slices, each one posted handler of at most 200 µs. Without progress it spins
/// briefly, then sleeps in Asio's reactor; with nothing to wait for it leaves the executor no work.
///
/// All state, the derived class's too, is guarded by one lock, under which no handler is called or,
/// until the poller has stopped, destroyed. The virtual functions run under it. An exception from
/// anything that does goes to `fail`, and never out of the executor's `run()`.
class poller : public std::enable_shared_from_this<poller> {
 public:
  poller(const poller&) = delete;
  poller& operator=(const poller&) = delete;
  virtual ~poller();

  /// Empty once the executor's context has been destroyed.
  const asio::any_io_executor& executor() const noexcept { return executor_; }

  /// Whether the executor's context has been destroyed.
  bool stopped() const noexcept { return stopped_.load(std::memory_order_acquire); }

  /// True in a forked child, for a poller that its parent made and bound to the process. It then
  /// does nothing, and `submit` drops the work.
  bool is_inherited() const noexcept { return maker_ && maker_->is_inherited(); }

  /// From any thread, without waiting: runs `work` under the lock, now or as soon as the holder
  /// can, and in the order of these calls.
  template <class Work>
  void submit(Work work) {
    if (is_inherited() || try_run(work)) return;
    auto for_holder = [this, later = std::move(work)]() mutable {
      const core::drop_scope own(false);  // The holder may be dropping some other `pending`.
      try_step(later);
    };
    if (lock_.defer(std::move(for_holder))) unlock();
  }

  /// As `submit`, but returns only when `work` has run.
  template <class Work>
  void submit_and_wait(Work work) {
    if (!is_inherited() && !try_run(work)) wait_for_holder(std::ref(work));
  }

  /// Under the lock: queues a handler, to be called from a time slice.
  void complete(detail::completion& finished) noexcept {
    (last_finished_ != nullptr ? last_finished_->next : first_finished_) = &finished;
    last_finished_ = &finished;
  }

  /// From any thread: counts the tasks that run on the same executor, in many short handlers. While
  /// there are any, time slices are short, and an idle one ends at once.
  void count_other_work(int change) noexcept {
    other_work_.fetch_add(change, std::memory_order_relaxed);
  }

 protected:
  explicit poller(const asio::any_io_executor& executor);

  /// Call once, when a `shared_ptr` owns the object. It polls for `spin` before it sleeps, which
  /// pays only if events come from other processes.
  void attach(std::chrono::nanoseconds spin = {});

  /// Call before `attach`, if a forked child would share what it drives.
  void bind_to_process() noexcept { maker_.emplace(); }

  /// Ends a sleep when `fd` becomes readable. It stays open until `unwatch_all`.
  void watch(int fd);
  void unwatch_all() noexcept;

  /// A function that ends a sleep, callable from any thread.
  std::function<void()> make_waker();

  /// Does a bounded step of work. Returns whether anything progressed.
  virtual bool poll() { return false; }

  /// False if `poll` never has work. The poller then sets its timer without a time slice first.
  virtual bool needs_polling() const { return true; }

  /// Handles what is due by `now`. Called at the start of each time slice.
  virtual void tick(core::time_point now) = 0;

  /// Whether there is anything to wait for.
  virtual bool busy() const = 0;

  /// When `tick` is next needed.
  virtual core::time_point next_deadline() const = 0;

  /// Asks to be woken by the next event. Returns false if one has come already.
  virtual bool prepare_to_sleep(core::time_point now) = 0;

  /// Follows every `prepare_to_sleep`.
  virtual void wake() {}

  /// The context is being destroyed: let go of all buffers, and `complete` every handler.
  virtual void stop() = 0;

  /// A step has thrown `cause`, and may have left its work half done. Its allocations may fail too.
  virtual void fail(const error& cause) noexcept = 0;

 private:
  class service;

  struct unlocker {
    poller* self;
    ~unlocker() {
      if (self != nullptr) self->unlock();
    }
  };

  struct watched {
    asio::posix::stream_descriptor descriptor;
    bool waiting = false;
  };

  /// Returns whether `work` has run to its end.
  template <class Work>
  bool try_step(Work&& work) noexcept {
    error cause;
    try {
      work();
      return true;
    } catch (...) {
      cause = core::to_error(std::current_exception());
    }
    fail(cause);  // Outside the `catch`, since it may switch to fibers.
    return false;
  }

  /// Returns false, and does nothing, if another thread has the lock.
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
  bool has_other_work() const noexcept { return other_work_.load(std::memory_order_relaxed) > 0; }
  void run_time_slice();
  bool try_poll() noexcept;
  bool call_next_handler();
  bool idle_step(core::time_point now);
  void post_time_slice() noexcept;
  void mark_active();
  void sleep(core::time_point now);
  void set_timer();
  void cancel_waits();
  void unlock();

  asio::any_io_executor executor_;
  service* service_ = nullptr;
  std::optional<core::process_stamp> maker_;
  std::atomic<bool> stopped_{false};
  std::atomic<int> other_work_{0};
  core::combining_lock lock_;

  detail::completion* first_finished_ = nullptr;
  detail::completion* last_finished_ = nullptr;

  std::optional<asio::steady_timer> timer_;
  std::list<watched> watched_;
  unsigned timer_waits_ = 0;  // Cancelled ones count until their handlers have run.
  bool timer_set_ = false;

  core::time_point last_progress_;
  int handlers_since_poll_ = 0;
  core::spin_policy spin_;
  bool spins_ = false;
  bool slice_posted_ = false;
  bool asleep_ = false;
  bool active_ = false;
};

}  // namespace convene::async
