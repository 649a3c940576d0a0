#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "core/sanitizers.hpp"

namespace convene::core {

/// Recycles blocks by size, so that a steady stream of operations allocates nothing. Blocks are
/// aligned to 64 bytes. Not thread-safe.
class pool {
 public:
  pool() = default;
  pool(const pool&) = delete;
  pool& operator=(const pool&) = delete;
  ~pool() { trim(); }

  /// Frees the blocks that are kept for reuse.
  void trim() noexcept {
    for (block*& head : free_) {
      while (head != nullptr) ::operator delete(std::exchange(head, head->next), alignment);
    }
    kept_ = 0;
  }

  void* allocate(std::size_t size) {
    if (size > max_block) return ::operator new(size, alignment);
    const std::size_t order = order_of(size);
    if (free_[order] == nullptr) return ::operator new(std::size_t{1} << order, alignment);
    kept_ -= std::size_t{1} << order;
    return std::exchange(free_[order], free_[order]->next);
  }

  void deallocate(void* memory, std::size_t size) noexcept {
    const std::size_t order = order_of(size);
    if (size > max_block || kept_ + (std::size_t{1} << order) > max_kept) {
      ::operator delete(memory, alignment);
      return;
    }
    kept_ += std::size_t{1} << order;
    free_[order] = new (memory) block{free_[order]};
  }

  template <class T, class... Args>
  T& make(Args&&... args) {
    void* memory = allocate(sizeof(T));
    try {
      return *new (memory) T(std::forward<Args>(args)...);
    } catch (...) {
      deallocate(memory, sizeof(T));
      throw;
    }
  }

  template <class T>
  void destroy(T& object) noexcept {
    object.~T();
    deallocate(&object, sizeof(T));
  }

 private:
  struct block {
    block* next;
  };

  static constexpr std::align_val_t alignment{64};
  static constexpr std::size_t max_block = std::size_t{4} << 20;
#ifdef CONVENE_ADDRESS_SANITIZER
  static constexpr std::size_t max_kept = 0;  // Recycling would hide a use after free.
#else
  static constexpr std::size_t max_kept = std::size_t{8} << 20;
#endif

  static std::size_t order_of(std::size_t size) noexcept {
    return size <= 64 ? 6 : static_cast<std::size_t>(std::bit_width(size - 1));
  }

  std::array<block*, std::bit_width(max_block)> free_{};
  std::size_t kept_ = 0;  // The bytes in `free_`, which has a list for each power of two.
};

/// A base class for objects that are made by `new (pool) T(...)` and freed by a plain `delete`,
/// perhaps through a base class. The pool and the size are stored just before the object.
class pooled {
 public:
  static void* operator new(std::size_t size, pool& source) {
    return new (source.allocate(sizeof(header) + size)) header{&source, sizeof(header) + size} + 1;
  }
  static void operator delete(void* object) noexcept {
    header* const block = static_cast<header*>(object) - 1;
    block->source->deallocate(block, block->size);
  }
  static void operator delete(void* object, pool& /*source*/) noexcept { operator delete(object); }

 private:
  struct alignas(std::max_align_t) header {
    pool* source;
    std::size_t size;
  };
};

/// A fixed number of default-initialised `T`s from a pool.
template <class T>
class pooled_array : public std::span<T> {
 public:
  pooled_array(pool& source, std::size_t count)
      : std::span<T>(count == 0 ? nullptr : static_cast<T*>(source.allocate(count * sizeof(T))),
                     count),
        pool_(source) {
    std::uninitialized_default_construct_n(this->data(), count);
  }
  pooled_array(const pooled_array&) = delete;
  pooled_array& operator=(const pooled_array&) = delete;
  ~pooled_array() {
    std::destroy_n(this->data(), this->size());
    if (!this->empty()) pool_.deallocate(static_cast<void*>(this->data()), this->size_bytes());
  }

 private:
  pool& pool_;
};

}  // namespace convene::core
