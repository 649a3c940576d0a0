#include "link/arena.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include <fmt/format.h>

#include "link/segment.hpp"

namespace convene::link {
namespace {

// Each block takes one of the process's mappings, of which Linux allows 65,530.
constexpr std::size_t max_blocks = 16384;
// `free_inherited` stops once it has found this many blocks that a child still maps.
constexpr int inherited_per_call = 4;

std::uint64_t page_size() noexcept { return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)); }

/// The host's RAM and swap at most. The kernel charges a memfd's pages only as they are touched, so
/// nothing else would refuse a block that is too large.
std::uint64_t arena_size() noexcept {
  struct sysinfo host{};
  sysinfo(&host);
  const auto size =
      std::min<std::uint64_t>((host.totalram + host.totalswap) * host.mem_unit, largest_file());
  return size / page_size() * page_size();
}

struct flock lock_on(std::uint64_t offset, std::uint64_t size, short type) noexcept {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(offset);
  range.l_len = static_cast<off_t>(size);
  return range;
}

}  // namespace

arena::arena() {
  const std::uint64_t size = arena_size();
  file_ = create_sealed("convene-arena", size);
  add_gap({0, size});
}

std::shared_ptr<void> arena::allocate(std::size_t bytes) {
  if (bytes < smallest_block || maker_.is_inherited()) return nullptr;
  free_inherited();
  const std::uint64_t size = (bytes + page_size() - 1) / page_size() * page_size();
  std::unique_lock lock(mutex_);
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end() || blocks_.size() == max_blocks) return nullptr;
  const extent gap{fit->second, fit->first};
  void* address = map({gap.offset, size});
  if (address == MAP_FAILED) return nullptr;
  try {
    remove_gap(gap);
    if (gap.size > size) add_gap({gap.offset + size, gap.size - size});
    blocks_.emplace(reinterpret_cast<std::uintptr_t>(address), extent{gap.offset, size});
  } catch (const std::bad_alloc&) {
    munmap(address, size);
    throw;
  }
  used_.store(true, std::memory_order_relaxed);
  lock.unlock();
  return {address, [self = shared_from_this(), size](void* block) {
            if (!self->maker_.is_inherited()) return self->release(block);
            munmap(block, size);
          }};
}

/// An OFD lock belongs to an open file description, so the file is opened anew for each block. Only
/// the mapping keeps that description open, so the lock lasts exactly as long as the mapping.
void* arena::map(extent block) const noexcept {
  std::array<char, 32> path{};
  fmt::format_to_n(path.data(), path.size() - 1, "/proc/self/fd/{}", file_.get());
  const core::descriptor opening(open(path.data(), O_RDWR | O_CLOEXEC));
  const struct flock range = lock_on(block.offset, block.size, F_RDLCK);
  if (!opening || fcntl(opening.get(), F_OFD_SETLK, &range) != 0) return MAP_FAILED;
  return mmap(nullptr, block.size, PROT_READ | PROT_WRITE, MAP_SHARED, opening.get(),
              static_cast<off_t>(block.offset));
}

/// Whether any process still holds the lock that `map` took. True if the query fails.
bool arena::is_mapped(extent block) const noexcept {
  struct flock range = lock_on(block.offset, block.size, F_WRLCK);
  return fcntl(file_.get(), F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

void arena::release(void* address) noexcept {
  std::unique_lock lock(mutex_);
  const extent block = blocks_.extract(reinterpret_cast<std::uintptr_t>(address)).mapped();
  lock.unlock();  // Unmapping is slow, and the engine may be waiting in `offset_of`.
  munmap(address, block.size);
  free_inherited();
  try_free(block);
}

void arena::free_inherited() noexcept {
  for (int in_use = 0; in_use < inherited_per_call;) {
    std::unique_lock lock(mutex_);
    if (std::cmp_less_equal(inherited_.size(), in_use)) return;
    const extent block = inherited_.front();
    inherited_.pop_front();
    lock.unlock();
    if (!try_free(block)) ++in_use;
  }
}

/// Frees the block's pages and merges its range into the gaps. If a child still maps the block, it
/// returns false and queues the block in `inherited_` for another try.
bool arena::try_free(extent block) noexcept try {
  if (is_mapped(block)) {
    const std::lock_guard lock(mutex_);
    inherited_.push_back(block);
    return false;
  }
  // Punching a hole frees the pages in every process, and makes the range read as zero. If that
  // fails, the range is never reused.
  if (fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(block.offset), static_cast<off_t>(block.size)) != 0) {
    return true;
  }

  const std::lock_guard lock(mutex_);
  if (const auto after = gaps_.find(block.offset + block.size); after != gaps_.end()) {
    block.size += after->second;
    remove_gap({after->first, after->second});
  }
  if (const auto next = gaps_.lower_bound(block.offset); next != gaps_.begin()) {
    const extent before{std::prev(next)->first, std::prev(next)->second};
    if (before.offset + before.size == block.offset) {
      block = {before.offset, before.size + block.size};
      remove_gap(before);
    }
  }
  add_gap(block);
  return true;
} catch (const std::bad_alloc&) {
  return false;  // The range is never reused. At worst, later tensors come from the heap.
}

void arena::add_gap(extent gap) {
  gaps_.emplace(gap.offset, gap.size);
  by_size_.emplace(gap.size, gap.offset);
}

void arena::remove_gap(extent gap) noexcept {
  gaps_.erase(gap.offset);
  by_size_.erase({gap.size, gap.offset});
}

std::optional<std::uint64_t> arena::offset_of(std::span<const std::byte> data) const noexcept {
  if (!used_.load(std::memory_order_relaxed)) return std::nullopt;
  const auto address = reinterpret_cast<std::uintptr_t>(data.data());
  const std::lock_guard lock(mutex_);
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(next);
  if (address - start + data.size() > block.size) return std::nullopt;
  return block.offset + (address - start);
}

}  // namespace convene::link
