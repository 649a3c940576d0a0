#include "sync/monitor.hpp"

namespace convene {

error detail::thrown_in(std::string_view operation, const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const exception& e) {
    return e.error();
  } catch (const std::bad_alloc&) {
    return core::within(operation, core::to_error(thrown));
  } catch (const std::exception& e) {
    return core::failure(errc::invalid_argument, "{} threw: {}", operation, e.what());
  } catch (...) {
    return core::failure(errc::invalid_argument, "{} threw", operation);
  }
}

namespace sync {

void monitor::begin(detail::wait_limits& limits, asio::cancellation_slot slot) {
  if (std::exchange(limits.begun, true)) return;
  const bool is_timed = limits.timeout != forever || limits.deadline != core::never;
  limits.began = is_timed ? core::clock::now() : core::never;
  limits.timeout = detail::limited_by(limits.deadline, limits.timeout, limits.began);
  limits.cancellation = connect(slot, cancellable_by_);
}

bool monitor::hand_over() {
  waiter* next = lock.hand_over();
  if (next != nullptr) next->resume();
  return next != nullptr;
}

/// Waiters that have yielded alternate with those queued for the lock, so that neither starves.
bool monitor::poll() {
  if ((std::exchange(yielded_last_, false) || yielded_.empty()) && hand_over()) return true;
  if (yielded_.empty()) return false;
  waiter& next = yielded_.front();
  yielded_.pop_front();
  yielded_last_ = true;
  next.resume();
  return true;
}

/// A step of the loop has thrown, perhaps while delivering a timeout or a cancellation. The monitor
/// cannot tell which waiter has missed that, so it fails them all.
void monitor::fail(const error& cause) noexcept {
  operations.for_each([&cause](async::operation& op) { static_cast<waiter&>(op).fail(cause); });
}

}  // namespace sync
}  // namespace convene
