#include "link/arena.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "link/segment.hpp"

namespace convene::link {
namespace {

// Each takes one of the process's mappings, of which Linux allows 65,530.
constexpr std::size_t max_blocks = 16384;
constexpr std::size_t first_window = std::size_t{1} << 20;

std::uint64_t page_size() noexcept { return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)); }

/// No more than the host has, since the kernel counts such pages only as they are touched.
std::uint64_t arena_size() noexcept {
  struct sysinfo host{};
  sysinfo(&host);
  rlimit files{.rlim_cur = RLIM_INFINITY, .rlim_max = RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &files);  // Passing it would raise SIGXFSZ.
  const auto size =
      std::min<std::uint64_t>((host.totalram + host.totalswap) * host.mem_unit, files.rlim_cur);
  return size / page_size() * page_size();
}

}  // namespace

arena::arena() : maker_(getpid()) {
  const std::uint64_t size = arena_size();
  file_ = create_sealed("convene-arena", size);
  add_gap({0, size});
}

std::shared_ptr<void> arena::allocate(std::size_t bytes) {
  if (bytes < smallest_block || getpid() != maker_) return nullptr;
  const std::uint64_t size = (bytes + page_size() - 1) / page_size() * page_size();
  void* address = nullptr;
  {
    const std::lock_guard lock(mutex_);
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit == by_size_.end() || blocks_.size() == max_blocks) return nullptr;
    const extent gap{fit->second, fit->first};
    address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(),
                   static_cast<off_t>(gap.offset));
    if (address == MAP_FAILED) return nullptr;
    remove_gap(gap);
    if (gap.size > size) add_gap({gap.offset + size, gap.size - size});
    blocks_.emplace(reinterpret_cast<std::uintptr_t>(address), extent{gap.offset, size});
    used_.store(true, std::memory_order_relaxed);
  }
  return {address, [self = shared_from_this(), size](void* block) {
            if (getpid() == self->maker_) return self->release(block);
            munmap(block, size);
          }};
}

void arena::release(void* address) noexcept {
  std::unique_lock lock(mutex_);
  extent freed = blocks_.extract(reinterpret_cast<std::uintptr_t>(address)).mapped();
  lock.unlock();  // This takes long, and the loop may be waiting to look up another block.
  munmap(address, freed.size);
  // A hole has no pages, here or in a peer, and reads as zero. Without one, the range is lost.
  if (fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(freed.offset), static_cast<off_t>(freed.size)) != 0) {
    return;
  }
  lock.lock();
  if (const auto after = gaps_.find(freed.offset + freed.size); after != gaps_.end()) {
    freed.size += after->second;
    remove_gap({after->first, after->second});
  }
  if (const auto next = gaps_.lower_bound(freed.offset); next != gaps_.begin()) {
    const extent before{std::prev(next)->first, std::prev(next)->second};
    if (before.offset + before.size == freed.offset) {
      freed = {before.offset, before.size + freed.size};
      remove_gap(before);
    }
  }
  add_gap(freed);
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

arena_window::arena_window(const core::descriptor& file) : file_size_(sealed_size(file)) {
  void* address = mmap(nullptr, first_window, PROT_READ, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) core::raise_errno("cannot map shared memory");
  adopt(address, first_window);
}

const std::byte* arena_window::view(std::uint64_t offset, std::size_t size) {
  if (size > file_size_ || offset > file_size_ - size) return nullptr;
  if (offset + size > mapped_) {
    // From an old size of 0 it makes another mapping of the same file, and leaves views valid.
    const std::size_t wider = std::bit_ceil(offset + size);
    void* address = mremap(mappings_.back().get(), 0, wider, MREMAP_MAYMOVE);
    if (address == MAP_FAILED) return nullptr;
    madvise(mappings_.back().get(), mapped_, MADV_DONTNEED);  // Or its pages would count twice.
    adopt(address, wider);
  }
  return static_cast<const std::byte*>(mappings_.back().get()) + offset;
}

void arena_window::adopt(void* address, std::size_t size) {
  mappings_.emplace_back(address, [size](void* p) { munmap(p, size); });
  mapped_ = size;
  madvise(address, size, MADV_DONTDUMP);  // A core dump would fill the holes.
}

}  // namespace convene::link
