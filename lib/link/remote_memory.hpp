#pragma once

// Single-copy messages: the sender exposes a region of its memory, and the receiver reads it there.
//
// The sender must be free to reuse that memory the moment its send ends early, and a frame that
// said so would come too late. So each region's id is kept in shared memory. The sender clears it
// to cancel the exposure, the receiver clears it after its last read, and only one succeeds.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/prefetch.hpp"

namespace convene::link {

/// The regions exposed in one direction, in shared memory. All zero is its initial state.
struct region_table {
  struct alignas(64) entry {
    std::atomic<std::uint64_t> id;
    std::atomic<std::uint64_t> address;
    std::atomic<bool> in_arena;  // Then `address` is an offset in the arena.
  };

  entry& of(std::uint64_t id) noexcept { return entries[id % entries.size()]; }

  std::array<entry, 32> entries;

  /// Where the sender keeps a random number, and the number: any other process lacks it.
  std::atomic<std::uint64_t> canary_address;
  std::atomic<std::uint64_t> canary;
  std::atomic<bool> unreadable;  ///< The receiver can reach only the arena.
};

/// The regions that this rank and one peer expose to each other. Ids are not 0, and never reused.
class remote_memory {
 public:
  struct region {
    const std::byte* view = nullptr;  ///< If it is mapped here.
    std::uint64_t address = 0;        ///< Otherwise, for `read`.
  };

  remote_memory(region_table& own_table, region_table& peer_table) noexcept
      : own_table_(own_table), peer_table_(peer_table) {}
  remote_memory(const remote_memory&) = delete;
  remote_memory& operator=(const remote_memory&) = delete;
  virtual ~remote_memory() = default;

  /// Lets the peer read `data`. Returns false if it had better be sent through the ring.
  bool expose(std::uint64_t id, std::span<const std::byte> data, bool only_arena) noexcept {
    const std::optional<location> where = locate(data);
    region_table::entry& e = own_table_.of(id);
    if (!where || (only_arena && !where->in_arena)) return false;
    if (e.id.load(std::memory_order_acquire) != 0) return false;
    e.address.store(where->number, std::memory_order_relaxed);
    e.in_arena.store(where->in_arena, std::memory_order_relaxed);
    e.id.store(id, std::memory_order_release);
    core::prefetch_to_write(&own_table_.of(id + 1));
    return true;
  }

  /// Ends an exposure. Returns false if the region was released or cancelled already.
  bool cancel(std::uint64_t id) noexcept { return clear(own_table_, id); }

  /// The peer's region `id`; empty if its exposure has been cancelled, or it cannot be mapped.
  std::optional<region> find(std::uint64_t id, std::size_t size) {
    const region_table::entry& e = peer_table_.of(id);
    core::prefetch_to_write(&e);  // So that `release` costs no second miss.
    if (!is_exposed(id)) return std::nullopt;
    const std::uint64_t number = e.address.load(std::memory_order_relaxed);
    if (!e.in_arena.load(std::memory_order_relaxed)) return region{.address = number};
    const std::byte* view = view_of(number, size);
    return view != nullptr ? std::optional(region{.view = view}) : std::nullopt;
  }

  bool is_exposed(std::uint64_t id) const noexcept {
    return peer_table_.of(id).id.load(std::memory_order_acquire) == id;
  }

  /// Copies from the peer's process, and returns whether it could.
  virtual bool read(std::uint64_t address, std::span<std::byte> to) noexcept = 0;

  /// Ends the reading of the peer's region `id`. Returns whether all that was read is valid.
  bool release(std::uint64_t id) noexcept { return clear(peer_table_, id) && views_hold(); }

 protected:
  struct location {
    std::uint64_t number;
    bool in_arena;
  };

  virtual std::optional<location> locate(std::span<const std::byte> data) noexcept = 0;

  /// That part of the peer's arena, or null. It stays valid as long as this object.
  virtual const std::byte* view_of(std::uint64_t offset, std::size_t size) = 0;

  /// Whether the views have shown the peer's memory until now.
  virtual bool views_hold() const noexcept { return true; }

  region_table& own_table_;
  region_table& peer_table_;

 private:
  static bool clear(region_table& table, std::uint64_t id) noexcept {
    return table.of(id).id.compare_exchange_strong(id, 0, std::memory_order_acq_rel);
  }
};

}  // namespace convene::link
