#pragma once

// A lock-free queue of frames from one process to another, in memory that both have mapped.
//
// Each frame takes a slot, one cache line that holds its head and a payload of up to 8 bytes. The
// reader polls the next slot's sequence number, so a small frame costs one cache miss. A larger
// payload is contiguous in a data area; both ends compute its position from the lengths alone.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "core/prefetch.hpp"
#include "link/remote_memory.hpp"
#include "link/transport.hpp"

namespace convene::link {

/// The ring's header in shared memory, followed by the data area. All zero is its initial state.
struct ring {
  static constexpr std::uint32_t slot_count = 256;
  static constexpr std::size_t cache_line = 64;

  struct alignas(cache_line) slot {
    std::atomic<std::uint32_t> sequence;  // The frame's number, from 1. It publishes the frame.
    frame_head head;
    std::array<std::byte, 8> small;
  };

  // The groups are two cache lines apart, because processors fetch lines in pairs. First comes the
  // reader's progress, in frames and in bytes of the data area.
  alignas(2 * cache_line) std::atomic<std::uint32_t> frames_read;
  std::atomic<std::uint64_t> data_read;
  // Set by an end that is about to sleep. `store_load_fence` in shm.cpp orders their accesses.
  alignas(2 * cache_line) std::atomic<std::uint32_t> reader_asleep;
  std::atomic<std::uint32_t> writer_asleep;
  alignas(2 * cache_line) region_table remote;  // The regions that the writer exposes.
  alignas(2 * cache_line) std::array<slot, slot_count> slots;
};

static_assert(sizeof(ring::slot) == ring::cache_line);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

/// The base of `ring_writer` and `ring_reader`: one end's private position in the ring.
class ring_end {
 public:
  /// `memory` holds a `ring` and `capacity` more bytes; `capacity` is a power of two.
  ring_end(std::byte* memory, std::size_t capacity) noexcept
      : shared_(reinterpret_cast<ring*>(memory)),
        data_(memory + sizeof(ring)),
        capacity_(capacity) {}

  ring& shared() const noexcept { return *shared_; }

  /// Returns whether this end has pushed or popped a frame since the last call.
  bool take_progress() noexcept { return std::exchange(reported_, frames_) != frames_; }

 protected:
  static bool is_small(std::size_t length) noexcept { return length <= sizeof(ring::slot::small); }

  ring::slot& next_slot() const noexcept { return shared_->slots[frames_ % ring::slot_count]; }

  /// The `position_` at which the next payload starts. A payload is never split: if it does not fit
  /// before the end of the data area, it starts at the beginning.
  std::uint64_t start_of(std::size_t length) const noexcept {
    const std::size_t room = capacity_ - (position_ & (capacity_ - 1));
    return length <= room ? position_ : position_ + room;
  }

  std::uint64_t end_of(std::size_t length) const noexcept {
    if (is_small(length)) return position_;
    return start_of(length) + ((length + ring::cache_line - 1) & ~(ring::cache_line - 1));
  }

  std::byte* payload_of(std::size_t length) const noexcept {
    return is_small(length) ? next_slot().small.data()
                            : data_ + (start_of(length) & (capacity_ - 1));
  }

  ring* shared_;
  std::byte* data_;
  std::size_t capacity_;
  std::uint64_t position_ = 0;  // Bytes of the data area used so far, over all laps.
  std::uint32_t frames_ = 0;    // Frames pushed or popped so far.
  std::uint32_t reported_ = 0;  // `frames_` at the last `take_progress`.
};

class ring_writer : public ring_end {
 public:
  using ring_end::ring_end;

  /// Whether a frame with `length` bytes of payload fits. `length` is at most half the capacity.
  bool has_room(std::size_t length) noexcept {
    if (fits(length)) return true;
    // Both pair with the releases in `pop`, so nothing is overwritten while it is being read.
    frames_read_ = shared_->frames_read.load(std::memory_order_acquire);
    data_read_ = shared_->data_read.load(std::memory_order_acquire);
    return fits(length);
  }

  bool has_wrapped() const noexcept { return position_ >= capacity_; }

  /// Prefetches the next slot's cache line for writing, for a frame that is likely to come soon.
  void claim_slot() const noexcept { core::prefetch_to_write(&next_slot()); }

  /// `head` points to the bytes of a `frame_head`. Requires `has_room`.
  void push(const void* head, std::span<const std::byte> payload) noexcept {
    emplace(payload, [head](void* place) { std::memcpy(place, head, sizeof(frame_head)); });
  }

  /// As `push`, but `make_head(void*)` makes the head in its slot. Copying a head that has just
  /// been made would wait for its fields to reach the cache.
  template <class MakeHead>
  void emplace(std::span<const std::byte> payload, MakeHead make_head) noexcept {
    if (!payload.empty()) std::memcpy(payload_of(payload.size()), payload.data(), payload.size());
    make_head(&next_slot().head);
    publish(payload.size());
  }

  /// As the other `push`, for a whole frame, whose payload may be strided.
  void push(const frame& whole) noexcept {
    const std::size_t length = whole.payload.size();
    whole.payload.pack(payload_of(length), length);
    std::memcpy(&next_slot().head, whole.head.data(), sizeof(frame_head));
    publish(length);
  }

 private:
  static constexpr std::size_t max_claim = 4096;

  void publish(std::size_t length) noexcept {
    ring::slot& slot = next_slot();
    position_ = end_of(length);
    slot.sequence.store(++frames_, std::memory_order_release);  // Pairs with `has_frame`.
    if (!is_small(length) && length <= max_claim && fits(length)) claim(length);
  }

  /// Prefetches the cache lines for another payload of `length`, while no frame waits for them.
  void claim(std::size_t length) const noexcept {
    const std::byte* next = payload_of(length);
    for (std::size_t at = 0; at < length; at += ring::cache_line)
      core::prefetch_to_write(next + at);
  }

  bool fits(std::size_t length) const noexcept {
    return frames_ - frames_read_ < ring::slot_count && end_of(length) - data_read_ <= capacity_;
  }

  // The reader's progress as last seen: its cache line is fetched only when the ring looks full.
  std::uint32_t frames_read_ = 0;
  std::uint64_t data_read_ = 0;
};

class ring_reader : public ring_end {
 public:
  using ring_end::ring_end;

  bool has_frame() const noexcept {
    // Pairs with the release in `push`, which makes the head and the payload visible.
    return next_slot().sequence.load(std::memory_order_acquire) == frames_ + 1;
  }

  /// Requires `has_frame`. The peer can still write to the head, so copy it before validating it.
  const frame_head& head() const noexcept { return next_slot().head; }

  /// Requires `length` to be at most the capacity.
  const std::byte* payload(std::size_t length) const noexcept { return payload_of(length); }

  /// Frees the frame, whose payload had `length` bytes. The releases pair with `has_room`.
  void pop(std::size_t length) noexcept {
    position_ = end_of(length);
    shared_->data_read.store(position_, std::memory_order_release);
    shared_->frames_read.store(++frames_, std::memory_order_release);
  }
};

/// This rank's ends of one shared-memory link. A null `remote` would rule out single copy.
struct ring_pair {
  ring_reader in;
  ring_writer out;
  remote_memory* remote = nullptr;
};

}  // namespace convene::link
