#include "link/arena_window.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>

#include "core/sanitizers.hpp"
#include "link/segment.hpp"

#ifdef CONVENE_THREAD_SANITIZER
// The sanitizer's runtime has these, but its headers do not.
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace convene::link {
namespace {

constexpr std::size_t first_window = std::size_t{1} << 20;
// `close` drops pages in steps of this size, since other threads' `mmap` may wait for each step.
constexpr std::size_t unmapped_at_once = std::size_t{16} << 20;

/// The device and inode of `path`, or of `file` itself if `path` is empty. Zeros on failure.
std::pair<dev_t, ino_t> identity_of(int file, const char* path) noexcept {
  struct stat status{};
  if (fstatat(file, path, &status, AT_EMPTY_PATH) != 0) return {};
  return {status.st_dev, status.st_ino};
}

/// Not munmap, since the engine may be reading through a view at this moment. It discards what it
/// reads then, but ThreadSanitizer would take the new mapping for a write that races with it.
void replace_with_zeros(std::span<std::byte> mapping) noexcept {
#ifdef CONVENE_THREAD_SANITIZER
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
#endif
  static_cast<void>(mmap(mapping.data(), mapping.size(), PROT_READ,
                         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
#ifdef CONVENE_THREAD_SANITIZER
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
#endif
}

}  // namespace

arena_window::arena_window(const core::descriptor& file, std::string path)
    : file_size_(sealed_size(file)),
      identity_(identity_of(file.get(), "")),
      path_(std::move(path)) {
  if (!reopen() && !map(file)) core::raise_errno("cannot map shared memory");
}

/// Empty unless `path_` still names the peer's arena. A dead process's id is reused, so the path
/// may name any file, and is checked both before and after it is opened.
core::descriptor arena_window::reopen() const noexcept {
  if (identity_of(AT_FDCWD, path_.c_str()) != identity_) return {};
  core::descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  return identity_of(file.get(), "") == identity_ ? std::move(file) : core::descriptor();
}

bool arena_window::map(const core::descriptor& file) {
  mappings_.reserve(1);
  void* address = mmap(nullptr, first_window, PROT_READ, MAP_SHARED, file.get(), 0);
  if (address != MAP_FAILED) adopt(address, first_window);
  return is_mapped();
}

arena_window::~arena_window() {
  if (maker_.is_inherited()) return;  // A child may have mapped something else at these addresses.
  for (const std::span<std::byte> mapping : mappings_) munmap(mapping.data(), mapping.size());
}

const std::byte* arena_window::view(std::uint64_t offset, std::size_t size) {
  const std::lock_guard lock(mutex_);
  if (!is_open() || size > file_size_ || offset > file_size_ - size) return nullptr;
  if (!is_mapped() && ((before_mapping && !before_mapping()) || !map(reopen()))) return nullptr;
  if (const std::span<std::byte> last = mappings_.back(); offset + size > last.size()) {
    mappings_.reserve(mappings_.size() + 1);
    // With an old size of 0, mremap maps the same file a second time, so earlier views stay valid.
    const std::size_t wider = std::bit_ceil(offset + size);
    void* address = mremap(last.data(), 0, wider, MREMAP_MAYMOVE);
    if (address == MAP_FAILED) return nullptr;
    madvise(last.data(), last.size(), MADV_DONTNEED);  // Or RSS would count the pages twice.
    adopt(address, wider);
  }
  return mappings_.back().data() + offset;
}

void arena_window::close() noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (!open_.exchange(false)) return;
  }
  for (const std::span<std::byte> mapping : mappings_) {
    for (std::size_t at = 0; at < mapping.size(); at += unmapped_at_once)
      madvise(&mapping[at], std::min(unmapped_at_once, mapping.size() - at), MADV_DONTNEED);
    replace_with_zeros(mapping);
  }
}

void arena_window::adopt(void* address, std::size_t size) noexcept {
  mappings_.emplace_back(static_cast<std::byte*>(address), size);
  madvise(address, size, MADV_DONTDUMP);  // A core dump would allocate the file's holes.
  madvise(address, size, MADV_DONTFORK);  // A child would keep a dead peer's memory alive.
}

}  // namespace convene::link
