#pragma once

// A loan lets the receiver of a large message read it in the sender's memory.
//
// The sender must be free to reuse that memory the moment it gives up, and a frame that said so
// would come too late. So each loan has a word in shared memory, which holds its ticket. The sender
// clears it to recall the loan, the receiver clears it after its last read, and only one succeeds.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/prefetch.hpp"

namespace convene::link {

/// The shared record of the loans in one direction. All zero is its initial state.
struct region_table {
  struct alignas(64) entry {
    std::atomic<std::uint64_t> id;
    std::atomic<std::uint64_t> place;
    std::atomic<bool> in_arena;  // Then `place` is an offset there, and otherwise an address.
  };

  entry& of(std::uint64_t id) noexcept { return entries[id % entries.size()]; }

  std::array<entry, 32> entries;

  /// Where the lender keeps a random number, and the number: a process that lacks it is another.
  std::atomic<std::uint64_t> canary_address;
  std::atomic<std::uint64_t> canary;
  std::atomic<bool> unreadable;  ///< The borrower can reach only the arena.
};

/// One end's loans to a peer and from it. Tickets are not 0, and are never used twice.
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

  /// Returns false if `data` had better be sent.
  bool expose(std::uint64_t id, std::span<const std::byte> data, bool only_arena) noexcept {
    const std::optional<place> where = place_of(data);
    region_table::entry& e = own_table_.of(id);
    if (!where || (only_arena && !where->in_arena)) return false;
    if (e.id.load(std::memory_order_acquire) != 0) return false;
    e.place.store(where->number, std::memory_order_relaxed);
    e.in_arena.store(where->in_arena, std::memory_order_relaxed);
    e.id.store(id, std::memory_order_release);
    core::prefetch_to_write(&own_table_.of(id + 1));
    return true;
  }

  /// Returns false if it had ended already.
  bool cancel(std::uint64_t id) noexcept { return clear(own_table_, id); }

  /// Nothing if it has been recalled, or is out of reach.
  std::optional<region> find(std::uint64_t id, std::size_t size) {
    const region_table::entry& e = peer_table_.of(id);
    core::prefetch_to_write(&e);  // So that giving it back costs no second miss.
    if (!is_exposed(id)) return std::nullopt;
    const std::uint64_t number = e.place.load(std::memory_order_relaxed);
    if (!e.in_arena.load(std::memory_order_relaxed)) return region{.address = number};
    const std::byte* view = view_of(number, size);
    return view != nullptr ? std::optional(region{.view = view}) : std::nullopt;
  }

  bool is_exposed(std::uint64_t id) const noexcept {
    return peer_table_.of(id).id.load(std::memory_order_acquire) == id;
  }

  /// Copies from the peer's process, and returns whether it could.
  virtual bool read(std::uint64_t address, std::span<std::byte> to) noexcept = 0;

  /// Returns whether all that was read is good.
  bool release(std::uint64_t id) noexcept { return clear(peer_table_, id) && views_hold(); }

 protected:
  struct place {
    std::uint64_t number;
    bool in_arena;
  };

  virtual std::optional<place> place_of(std::span<const std::byte> data) noexcept = 0;

  /// That part of the peer's arena, or null. It stays valid as long as the desk.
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
