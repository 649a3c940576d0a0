#include "support/shortage.hpp"

#include <cstddef>
#include <cstdlib>
#include <new>

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,*-identifier-naming,*-no-malloc): the linker's names
extern "C" void* __real_aligned_alloc(std::size_t alignment, std::size_t size);

// Asio allocates its handlers with this.
extern "C" void* __wrap_aligned_alloc(std::size_t alignment, std::size_t size) {
  return convene::test::memory.should_fail() ? nullptr : __real_aligned_alloc(alignment, size);
}

void* operator new(std::size_t size, std::align_val_t alignment) {
  const auto unit = static_cast<std::size_t>(alignment);
  void* block = __wrap_aligned_alloc(unit, (size / unit + 1) * unit);
  return block != nullptr ? block : throw std::bad_alloc();
}
void* operator new(std::size_t size) {
  return operator new(size, std::align_val_t{alignof(std::max_align_t)});
}
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(size);
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*size*/) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t /*unit*/) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*size*/, std::align_val_t /*unit*/) noexcept {
  std::free(block);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,*-identifier-naming,*-no-malloc)
