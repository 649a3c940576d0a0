#pragma once

#include <string_view>

#include "core/poller.hpp"
#include "sync/lock.hpp"

namespace convene::sync {

/// A lock, and the calls on it and on its conditions: it runs their routines, one at a time, and
/// interrupts them on cancellation or timeout. Its poller makes that safe across threads.
class monitor : public core::poller {
 public:
  /// Starts the clock and connects `slot`, unless the call has begun before.
  void begin(detail::patience& limits, asio::cancellation_slot slot);

  /// The same for a call that is about to be launched, which then fails if there is no memory.
  void begin(detail::sync_call& call, asio::cancellation_slot slot) noexcept;

  fifo_lock lock;

 protected:
  /// `cancellable_by` are the types of cancellation that its calls honour.
  monitor(const asio::any_io_executor& executor, asio::cancellation_type cancellable_by)
      : poller(executor), cancellable_by_(cancellable_by) {}

  // The rest run under the poller's lock.

  /// Takes ownership of `call`, and runs the routine `make(caller&)` up to its first wait.
  template <class Make>
  void launch(detail::sync_call& call, Make make) {
    caller* made = nullptr;
    try {
      if (!call.result) made = new caller(call, make);
    } catch (const std::bad_alloc&) {
      call.result = core::out_of_memory();
    }
    made != nullptr ? admit(*made) : complete(call);
  }

  void interrupt(caller& c, const error& cause);

  /// Resumes the first in line if the lock is free, and returns whether it did.
  bool hand_over();

  /// Gives the loop back for a moment.
  auto yield(caller& c) noexcept {
    c.state = caller::waiting_for::its_turn;
    yielded_.push_back(c);
    return std::suspend_always();
  }

  /// Follows an interruption from outside.
  virtual void settle() {}

 private:
  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override { return !callers_.empty(); }
  core::time_point next_deadline() const override;
  bool prepare_to_sleep() override { return true; }
  void wake() override {}
  void stop() override;
  void fail(const error& cause) noexcept override;

  void admit(caller& c);
  void resume(caller& c);
  void end(caller& c);

  const asio::cancellation_type cancellable_by_;
  core::list<caller, in_monitor> callers_;
  core::list<caller, in_line> yielded_;
  core::sorted<caller> deadlines_;
  bool yielded_last_ = false;
};

}  // namespace convene::sync
