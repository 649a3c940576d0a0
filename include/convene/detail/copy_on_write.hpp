#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace convene::detail {

/// A `T` that is cheap to copy, since copies share the value until one calls `edit`. It has its own
/// reference count because `shared_ptr::use_count` does not synchronise with other threads.
template <class T>
class copy_on_write {
 public:
  copy_on_write() noexcept = default;
  copy_on_write(const copy_on_write& other) noexcept : shared_(other.shared_) {
    if (shared_ != nullptr) shared_->owners.fetch_add(1, std::memory_order_relaxed);
  }
  copy_on_write(copy_on_write&& other) noexcept : shared_(std::exchange(other.shared_, nullptr)) {}
  copy_on_write& operator=(copy_on_write other) noexcept {
    std::swap(shared_, other.shared_);
    return *this;
  }
  ~copy_on_write() {
    if (shared_ != nullptr && shared_->owners.fetch_sub(1, std::memory_order_acq_rel) == 1)
      delete shared_;
  }

  const T& operator*() const noexcept { return shared_ != nullptr ? shared_->value : empty; }
  const T* operator->() const noexcept { return &**this; }

  T& edit() {
    if (shared_ == nullptr || shared_->owners.load(std::memory_order_acquire) > 1) {
      copy_on_write own;
      own.shared_ = shared_ == nullptr ? new node : new node{shared_->value};
      std::swap(shared_, own.shared_);
    }
    return shared_->value;
  }

 private:
  struct node {
    T value;
    std::atomic<std::size_t> owners{1};
  };

  static constinit inline const T empty{};

  node* shared_ = nullptr;
};

}  // namespace convene::detail
