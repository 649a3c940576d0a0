#include "link/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>

#include "link/ring.hpp"

namespace convene::link {
namespace {

std::size_t ring_bytes(std::size_t capacity) noexcept { return sizeof(ring) + capacity; }

}  // namespace

std::uint64_t largest_file() noexcept {
  rlimit files{.rlim_cur = RLIM_INFINITY, .rlim_max = RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &files);
  return files.rlim_cur;
}

core::descriptor create_sealed(const char* label, std::size_t size) {
  if (size > largest_file()) {
    core::raise(errc::limit_exceeded, "shared memory of {} bytes is more than ulimit -f allows",
                size);
  }
  core::descriptor memory(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING),
                          "cannot create shared memory");
  if (ftruncate(memory.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    core::raise_errno("cannot size shared memory");
  }
  return memory;
}

std::size_t sealed_size(const core::descriptor& memory) {
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  struct stat status{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &status) != 0)
    core::raise(errc::backend_failure, "the shared memory is not sealed");
  return static_cast<std::size_t>(status.st_size);
}

std::size_t segment::capacity_for(int ranks) noexcept {
  // With up to 65 ranks, the data areas of one rank's rings add up to at most 8 MiB. They reach
  // their smallest size at 34 ranks.
  const std::size_t share =
      (std::size_t{4} << 20) / static_cast<std::size_t>(std::max(ranks - 1, 1));
  return std::clamp(std::bit_floor(share), std::size_t{64} << 10, std::size_t{512} << 10);
}

core::descriptor segment::create(std::size_t capacity) {
  return create_sealed("convene", 2 * ring_bytes(capacity));
}

segment::segment(const core::descriptor& memory, std::size_t capacity) : capacity_(capacity) {
  const std::size_t size = 2 * ring_bytes(capacity);
  if (sealed_size(memory) != size)
    core::raise(errc::backend_failure, "the shared memory is not sealed at {} bytes", size);
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (address == MAP_FAILED) core::raise_errno("cannot map shared memory");
  mapping_.reset(address, [size](void* p) { munmap(p, size); });
}

std::byte* segment::ring_memory(bool from_lower) const noexcept {
  return static_cast<std::byte*>(mapping_.get()) + (from_lower ? 0 : ring_bytes(capacity_));
}

}  // namespace convene::link
