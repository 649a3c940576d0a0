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
struct ledger {
  struct alignas(64) entry {
    std::atomic<std::uint64_t> ticket;
    std::atomic<std::uint64_t> place;
    std::atomic<bool> in_arena;  // Then `place` is an offset there, and otherwise an address.
  };

  entry& of(std::uint64_t ticket) noexcept { return entries[ticket % entries.size()]; }

  std::array<entry, 32> entries;

  /// Where the lender keeps a random number, and the number: a process that lacks it is another.
  std::atomic<std::uint64_t> witness_address;
  std::atomic<std::uint64_t> witness;
  std::atomic<bool> unreadable;  ///< The borrower can reach only the arena.
};

/// One end's loans to a peer and from it. Tickets are not 0, and are never used twice.
class loan_desk {
 public:
  struct loan {
    const std::byte* view = nullptr;  ///< If it is mapped here.
    std::uint64_t address = 0;        ///< Otherwise, for `read`.
  };

  loan_desk(ledger& lent, ledger& borrowed) noexcept : lent_(lent), borrowed_(borrowed) {}
  loan_desk(const loan_desk&) = delete;
  loan_desk& operator=(const loan_desk&) = delete;
  virtual ~loan_desk() = default;

  /// Returns false if `data` had better be sent.
  bool lend(std::uint64_t ticket, std::span<const std::byte> data, bool only_arena) noexcept {
    const std::optional<place> where = place_of(data);
    ledger::entry& e = lent_.of(ticket);
    if (!where || (only_arena && !where->in_arena)) return false;
    if (e.ticket.load(std::memory_order_acquire) != 0) return false;
    e.place.store(where->number, std::memory_order_relaxed);
    e.in_arena.store(where->in_arena, std::memory_order_relaxed);
    e.ticket.store(ticket, std::memory_order_release);
    core::prefetch_to_write(&lent_.of(ticket + 1));
    return true;
  }

  /// Returns false if it had ended already.
  bool recall(std::uint64_t ticket) noexcept { return clear(lent_, ticket); }

  /// Nothing if it has been recalled, or is out of reach.
  std::optional<loan> find(std::uint64_t ticket, std::size_t size) {
    const ledger::entry& e = borrowed_.of(ticket);
    core::prefetch_to_write(&e);  // So that giving it back costs no second miss.
    if (!stands(ticket)) return std::nullopt;
    const std::uint64_t number = e.place.load(std::memory_order_relaxed);
    if (!e.in_arena.load(std::memory_order_relaxed)) return loan{.address = number};
    const std::byte* view = view_of(number, size);
    return view != nullptr ? std::optional(loan{.view = view}) : std::nullopt;
  }

  bool stands(std::uint64_t ticket) const noexcept {
    return borrowed_.of(ticket).ticket.load(std::memory_order_acquire) == ticket;
  }

  /// Copies from the peer's process, and returns whether it could.
  virtual bool read(std::uint64_t address, std::span<std::byte> to) noexcept = 0;

  /// Returns whether all that was read is good.
  bool give_back(std::uint64_t ticket) noexcept { return clear(borrowed_, ticket) && views_hold(); }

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

  ledger& lent_;
  ledger& borrowed_;

 private:
  static bool clear(ledger& book, std::uint64_t ticket) noexcept {
    return book.of(ticket).ticket.compare_exchange_strong(ticket, 0, std::memory_order_acq_rel);
  }
};

}  // namespace convene::link
