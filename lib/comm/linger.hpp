#pragma once

#include <functional>
#include <map>
#include <optional>

#include "comm/link_set.hpp"
#include "core/clock.hpp"

namespace convene::comm {

/// Keeps an engine that has no operations running until its last frames are delivered, or a time
/// limit has passed, as `SO_LINGER` does for a socket. It decides when a `close` ends, and when the
/// links close.
class linger {
 public:
  /// A `close` whose communicator has been left. Destroying the waiter removes it from the queue.
  struct waiter : core::hook<linger> {
    /// Called when the wait is over. It must destroy the waiter.
    virtual void on_delivered() = 0;

    // Set by `await_delivery`.
    mesh::control_mark last_frames;
    core::time_point until;  ///< When it stops waiting for control frames.
    bool is_group = false;

   protected:
    ~waiter() = default;
  };

  /// `close` is called to close the links, and whatever the engine needs only while they are open.
  linger(mesh::protocol& protocol, link_set& links, std::chrono::nanoseconds limit,
         std::function<void()> close) noexcept
      : protocol_(protocol), links_(links), limit_(limit), close_(std::move(close)) {}

  /// Returns true until this rank has left every communicator, or the engine has failed.
  bool is_open() const noexcept { return stage_ == stage::open; }

  /// Call when every communicator has been left. The links then close once their data is delivered.
  void begin_leaving();

  /// Call after writing the links. `idle` is true if the engine has no operation.
  void update(bool idle) {
    if (is_open() && (!idle || !protocol_.peers.has_writers())) return until_.reset();
    if (idle) update_when_idle();
  }

  /// While `is_active`, the engine must keep running. `expire` gives up once `deadline` has passed.
  bool is_active() const noexcept { return until_.has_value(); }
  core::time_point deadline() const noexcept { return until_.value_or(core::never); }
  void expire(core::time_point now);

  /// Makes `w` wait for the control frames queued so far for `ranks`. `w` may be gone on return.
  void await_delivery(waiter& w, const mesh::group& ranks, bool is_group);

  /// Ends a bounded number of the waits that are over.
  void end_delivered(core::time_point now, bool idle);

  /// Whether a waiter's last frames have just been written, so that `end_delivered` is due.
  bool has_sent_last_frames() const noexcept;

  /// Returns true while a `close`, or the closing of the links, waits for frames to be delivered.
  bool is_draining() const noexcept { return stage_ == stage::leaving || !waiters_.empty(); }

  /// Returns true if it may be waiting for a socket to drain, which no event signals.
  bool awaits_kernel() const noexcept {
    return !waiters_.empty() || (stage_ == stage::leaving && !protocol_.peers.has_output());
  }

  /// Closes the links now, and ends every wait.
  void close_links();

  /// Marks the links as closed, and forgets the waiters without calling them.
  void discard() noexcept;

 private:
  enum class stage { open, leaving, closed };

  void update_when_idle();

  mesh::protocol& protocol_;
  link_set& links_;
  const std::chrono::nanoseconds limit_;
  const std::function<void()> close_;
  stage stage_ = stage::open;
  std::optional<core::time_point> until_;  // Set while the engine lingers: when it gives up.
  // Waiters for the same ranks end in order.
  std::map<const mesh::group*, core::list<waiter, linger>> waiters_;
};

}  // namespace convene::comm
