#pragma once

#include <memory>
#include <vector>

#include <asio/cancellation_signal.hpp>

#include "async/operation_set.hpp"
#include "async/poller.hpp"

namespace convene::async {

/// A poller that has operations, and cancels them when their slots ask, their deadlines pass or the
/// executor's context is destroyed. An engine, a monitor and a plan's runner are each one.
///
/// Work that starts, cancels or resumes an operation, apart from the loop's own `poll`, runs as an
/// *entry*: between `begin_entry` and `end_entry`. So those two are the one place that keeps the
/// loop's invariants.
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

  /// From any thread: makes `slot` cancel the operation that is given the result, if the signal is
  /// one of `types`. Returns null if the slot is not connected.
  std::shared_ptr<detail::cancel_state> connect(asio::cancellation_slot& slot,
                                                asio::cancellation_type types) {
    return slot.is_connected() ? assign_to(slot, types) : nullptr;
  }

  /// From any thread, outside the lock: as `operation_set::list`.
  void list_operations(std::vector<operation_record>& records, std::size_t most);

  /// From any thread: has `finished` called among the handlers, which is sooner than `asio::post`.
  void post(detail::completion& finished) {
    if (stopped()) return finished.destroy();
    submit([this, &finished] { stopped() ? finished.destroy() : complete(finished); });
  }

  /// As `post`. The function and what it has captured are destroyed outside the lock.
  template <class Work>
  void post_work(Work work) {
    post(*new posted_work<Work>(std::move(work)));
  }

  operation_set operations;  ///< Guarded by the lock.

 protected:
  using poller::poller;

  /// Under the lock.
  template <class Work>
  void run_entry(Work&& work) {
    if (!begin_entry()) return;
    work();
    end_entry();
  }

  /// Returns false to refuse the entry, whose work then does not run.
  virtual bool begin_entry() { return true; }
  virtual void end_entry() {}

  // An override of one of these calls it too.
  void tick(core::time_point now) override;
  bool busy() const override { return !operations.empty(); }
  core::time_point next_deadline() const override { return operations.next_due(); }
  bool prepare_to_sleep(core::time_point now) override { return operations.schedule_new(now); }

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
