#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "mesh/operation.hpp"

namespace convene::mesh {

/// The frames waiting to go to one peer. `data` frames go after everything else, and their sends
/// take turns, so a small message never waits for a large one. It owns the control frames only.
class send_queue {
 public:
  send_queue() = default;
  send_queue(const send_queue&) = delete;
  send_queue& operator=(const send_queue&) = delete;

  bool empty() const noexcept { return urgent_.empty() && bulk_.empty(); }

  /// Whether a new frame would be the next to be written.
  bool nothing_urgent() const noexcept { return urgent_.empty(); }

  void push(request& send) noexcept { urgent_.push_back(send); }

  /// Queues a send's next `data` frame, ahead of other sends' unless it has used up its quantum.
  void push_data(request& send, std::size_t max_payload) noexcept;

  /// Queues a frame that the queue owns. A `failed` frame is merged into the last queued one if it
  /// continues that one's range with the same error and the same `is_loss`.
  void push_control(const header& head, std::string payload = {});

  /// Adds `head` to the last queued frame if that is a `notices` of less than `max_payload`, and
  /// otherwise to a new one. Returns whether it made a new frame.
  bool push_notice(const header& head, std::size_t max_payload);

  /// How many control frames have been queued, and how many of those are written or discarded.
  std::uint64_t controls_queued() const noexcept { return controls_queued_; }
  std::uint64_t controls_gone() const noexcept { return controls_gone_; }

  /// These record that an operation's success depends on the delivery of all that has been written,
  /// or also of all that is queued. The engine's last `close` waits for that, past its time limit.
  void rely_on_written() noexcept { needed_bytes_ = bytes_written_; }
  void rely_on_queued() noexcept {
    rely_on_written();
    relies_on_queue_ = !empty();
  }

  /// Whether a success depends on a frame that is still queued, or on the last `bytes` written.
  bool relies_on_last(std::uint64_t bytes) const noexcept {
    return relies_on_queue_ || bytes > bytes_written_ - needed_bytes_;
  }

  /// How many control frames are waiting, including those that replace sends.
  std::size_t controls_held() const noexcept {
    return controls_queued_ - controls_gone_ + replacements_;
  }

  /// Whether the link has written part of the frame or buffered it. Such a frame must be finished.
  bool has_begun(const outgoing& frame) const noexcept;

  /// Takes the send's frame out of the queue, and puts a control frame in its place.
  void replace(request& send, const header& head, std::string payload);

  /// As `link::endpoint::outgoing`.
  std::size_t gather(std::span<link::frame> frames, std::size_t bytes) noexcept;

  /// As `link::endpoint::buffered`.
  void mark_buffered(std::size_t bytes) noexcept;

  /// As `link::endpoint::written`. Calls `sent(request&)` for each send whose frame is now out.
  template <class Sent>
  void consume(std::size_t bytes, Sent sent) {
    bytes_written_ += bytes;
    bytes += std::exchange(begun_bytes_, 0);
    for (std::size_t i = 0; bytes > 0; ++i) {
      outgoing& frame = *gathered_[i];
      unlink<in_queue>(frame);
      const std::size_t size = sizeof(header) + frame.head.length;
      if (bytes < size) {
        begun_bytes_ = bytes;
        begun_frames_ = std::max<std::size_t>(begun_frames_, 1);
        urgent_.push_front(frame);  // Nothing may come between the parts of a frame.
        break;
      }
      bytes -= size;
      if (begun_frames_ > 0) --begun_frames_;
      if (frame.is_control) {
        static_cast<control_frame&>(frame).counted ? ++controls_gone_ : --replacements_;
        delete static_cast<control_frame*>(&frame);
      } else {
        sent(static_cast<request&>(frame));
      }
    }
    if (relies_on_queue_) rely_on_queued();
  }

  /// Moves all the frames to `dropped`, unwritten, for `discard`. Call it before destruction.
  void drop_into(list<outgoing, in_queue>& dropped) noexcept;
  static void discard(outgoing& frame) noexcept;

 private:
  struct control_frame : outgoing {
    control_frame(const header& h, std::string text, bool is_counted);
    std::string bytes;
    bool counted;  // In `controls_queued`. A send's replacement is not, as it joins out of order.
  };

  list<outgoing, in_queue> urgent_;
  list<outgoing, in_queue> bulk_;  // `data` frames that have not begun.
  std::size_t begun_bytes_ = 0;    // How much of the first urgent frame has been written.
  std::size_t begun_frames_ = 0;   // How many frames at the front of `urgent_` have begun.
  std::uint64_t controls_queued_ = 0;
  std::uint64_t controls_gone_ = 0;
  std::uint64_t replacements_ = 0;
  std::uint64_t bytes_written_ = 0;
  std::uint64_t needed_bytes_ = 0;  // A success depends on the bytes written up to here.
  bool relies_on_queue_ = false;
  std::array<outgoing*, 32> gathered_{};  // The frames that the last `gather` gave.
};

}  // namespace convene::mesh
