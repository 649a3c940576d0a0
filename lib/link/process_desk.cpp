#include "link/process_desk.hpp"

#include <sys/uio.h>

#include <bit>

#include "core/random.hpp"

namespace convene::link {
namespace {

// Below this, two copies through the ring cost less than the system call and the round trip.
constexpr std::size_t smallest_read = std::size_t{32} << 10;

}  // namespace

process_desk::process_desk(ledger& lent, ledger& borrowed, const arena& own, arena_window& theirs,
                           pid_t peer)
    : loan_desk(lent, borrowed),
      arena_(own),
      window_(theirs),
      peer_(peer),
      witness_(core::random_value()) {
  lent_.witness_address = reinterpret_cast<std::uintptr_t>(&witness_);
  lent_.witness = witness_;
  if (peer_ == 0) borrowed_.unreadable = true;
}

process_desk::~process_desk() {
  for (ledger::entry& e : lent_.entries) e.ticket.exchange(0, std::memory_order_acq_rel);
}

std::optional<loan_desk::place> process_desk::place_of(std::span<const std::byte> data) noexcept {
  if (data.size() < arena::smallest_block) return std::nullopt;
  if (const auto offset = arena_.offset_of(data)) return place{*offset, true};
  if (data.size() < smallest_read || lent_.unreadable.load(std::memory_order_relaxed))
    return std::nullopt;
  return place{reinterpret_cast<std::uintptr_t>(data.data()), false};
}

/// The witness is read in the same call, in case the peer has called `exec`, or has died and left
/// its id to another process.
bool process_desk::read(std::uint64_t address, std::span<std::byte> to) noexcept {
  if (peer_ == 0) return false;
  const auto remote = [](std::uint64_t at) { return std::bit_cast<void*>(at); };
  std::uint64_t witness = 0;
  const std::array here{iovec{&witness, sizeof witness}, iovec{to.data(), to.size()}};
  const std::array there{iovec{remote(borrowed_.witness_address), sizeof witness},
                         iovec{remote(address), to.size()}};
  const ssize_t size =
      process_vm_readv(peer_, here.data(), here.size(), there.data(), there.size(), 0);
  if (size < 0 || witness != borrowed_.witness) {
    borrowed_.unreadable = true;
    return false;
  }
  return static_cast<std::size_t>(size) == sizeof witness + to.size();
}

}  // namespace convene::link
