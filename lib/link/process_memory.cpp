#include "link/process_memory.hpp"

#include <sys/uio.h>

#include <bit>

#include "core/clock.hpp"
#include "core/random.hpp"

namespace convene::link {
namespace {

// Below this, two copies through the ring cost less than the system call and the round trip.
constexpr std::size_t smallest_read = std::size_t{32} << 10;

}  // namespace

process_memory::process_memory(region_table& own_table, region_table& peer_table, const arena& own,
                               arena_window& theirs, pid_t pid)
    : remote_memory(own_table, peer_table),
      arena_(own),
      window_(theirs),
      pid_(pid),
      canary_(core::random_value()) {
  own_table_.canary_address = reinterpret_cast<std::uintptr_t>(&canary_);
  own_table_.canary = canary_;
  if (pid_ == 0) peer_table_.unreadable = true;
}

process_memory::~process_memory() {
  // Races with the peer's `release` as `cancel` does, so it needs `clear`'s memory order.
  for (region_table::entry& e : own_table_.entries) e.id.exchange(0, std::memory_order_acq_rel);
}

std::optional<remote_memory::location> process_memory::locate(
    std::span<const std::byte> data) noexcept {
  if (data.size() < arena::smallest_block) return std::nullopt;
  if (const auto offset = arena_.offset_of(data)) return location{*offset, true};
  if (data.size() < smallest_read || own_table_.unreadable.load(std::memory_order_relaxed))
    return std::nullopt;
  return location{reinterpret_cast<std::uintptr_t>(data.data()), false};
}

/// The canary is read in the same system call as the data. It shows whether the peer has called
/// `exec`, or has died and its process id has been reused.
bool process_memory::read(std::uint64_t address, std::span<std::byte> to) noexcept {
  if (pid_ == 0) return false;
  const auto remote = [](std::uint64_t at) { return std::bit_cast<void*>(at); };
  std::uint64_t canary = 0;
  const std::array here{iovec{&canary, sizeof canary}, iovec{to.data(), to.size()}};
  const std::array there{iovec{remote(peer_table_.canary_address), sizeof canary},
                         iovec{remote(address), to.size()}};
  const core::time_point start = core::clock::now();
  const ssize_t size =
      process_vm_readv(pid_, here.data(), here.size(), there.data(), there.size(), 0);
  if (size < 0 || canary != peer_table_.canary) {
    peer_table_.unreadable = true;
    return false;
  }
  if (to.size() >= smallest_read) {
    reads_.add(to.size(), core::clock::now() - start);
    peer_table_.read_cost.store(reads_.get(), std::memory_order_relaxed);
  }
  return static_cast<std::size_t>(size) == sizeof canary + to.size();
}

}  // namespace convene::link
