#pragma once

#include <memory>
#include <vector>

#include <asio/cancellation_signal.hpp>

#include "async/operation_set.hpp"
#include "async/poller.hpp"

namespace convene::async {

/// A poller that has operations, and cancels each when its slot is signalled, its deadline passes
/// or the executor's context is destroyed. An engine, a monitor and a plan's runner derive from it.
///
/// Work that starts, cancels or resumes an operation, apart from the loop's own `poll`, runs as an
/// *entry*: under the lock, between `begin_entry` and `end_entry`. A derived class keeps its
/// invariants in those two functions, so that no caller has to.
class progress_loop : public poller {
 public:
  /// From any thread: as `submit`, but runs `work` as an entry.
  template <class Work>
  void enter(Work work) {
    submit([this, work = std::move(work)]() mutable { run_entry(work); });
  }

  /// As `enter`, but returns only when `work` has run, or has been refused by `begin_entry`.
  template <class Work>
  void enter_and_wait(Work work) {
    submit_and_wait([&] { run_entry(work); });
  }

  /// From any thread: returns the state to construct an operation with, so that a signal of one of
  /// `types` on `slot` cancels that operation. Returns null if the slot is not connected.
  std::shared_ptr<detail::cancel_state> connect(asio::cancellation_slot& slot,
                                                asio::cancellation_type types) {
    return slot.is_connected() ? assign_to(slot, types) : nullptr;
  }

  /// From any thread, outside the lock: as `operation_set::list`.
  void list_operations(std::vector<operation_record>& records, std::size_t most);

  /// From any thread: queues `finished` with the loop's handlers, which run sooner than those of
  /// `asio::post`. If the loop has stopped, `finished` is destroyed instead.
  void post(detail::completion& finished) {
    if (stopped()) return finished.destroy();
    submit([this, &finished] { stopped() ? finished.destroy() : complete(finished); });
  }

  /// As `post`, for a function. The function and its captures are destroyed outside the lock.
  template <class Work>
  void post_work(Work work) {
    post(*new posted_work<Work>(std::move(work)));
  }

  operation_set operations;  ///< Guarded by the lock.

 protected:
  using poller::poller;

  /// Runs `work` as an entry. The caller holds the lock.
  template <class Work>
  void run_entry(Work&& work) {
    if (!begin_entry()) return;
    work();
    end_entry();
  }

  /// Returns false to refuse the entry, whose work then does not run.
  virtual bool begin_entry() { return true; }
  virtual void end_entry() {}

  // A class that overrides one of these four must also call the version here.
  void tick(core::time_point now) override;
  bool busy() const override { return !operations.empty(); }
  core::time_point next_deadline() const override { return operations.next_due(); }
  bool prepare_to_sleep(core::time_point now) override { return operations.schedule_new(now); }

  /// Cancels every operation with `cancel_reason::stopped`.
  void stop() override;

 private:
  template <class Work>
  class posted_work final : public detail::completion {
   public:
    explicit posted_work(Work work) noexcept : work_(std::move(work)) {}

    void complete() override { std::unique_ptr<posted_work>(this)->work_(); }
    void destroy() noexcept override { delete this; }

   private:
    Work work_;
  };

  std::shared_ptr<detail::cancel_state> assign_to(asio::cancellation_slot& slot,
                                                  asio::cancellation_type types);
};

}  // namespace convene::async
