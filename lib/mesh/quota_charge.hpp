#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

#include <convene/error.hpp>

namespace convene::mesh {

/// The total weight of some `quota_charge`s. One thread at a time changes it, and any may read it.
class quota_account {
 public:
  std::size_t get() const noexcept { return total_.load(std::memory_order_relaxed); }

 private:
  friend class quota_charge;
  void set(std::size_t total) noexcept { total_.store(total, std::memory_order_relaxed); }

  std::atomic<std::size_t> total_{0};
};

/// Adds a weight to a peer's `quota_used` until it is destroyed. It is a member of each object that
/// is kept for that peer's sake.
class quota_charge {
 public:
  /// Roughly the memory that one unit of weight stands for.
  static constexpr std::size_t bytes = 256;

  quota_charge() noexcept = default;
  quota_charge(quota_account& account, std::size_t weight) noexcept
      : account_(&account), weight_(weight) {
    account.set(account.get() + weight);
  }
  quota_charge(quota_charge&& other) noexcept
      : account_(std::exchange(other.account_, nullptr)), weight_(other.weight_) {}
  quota_charge& operator=(quota_charge other) noexcept {
    std::swap(account_, other.account_);
    std::swap(weight_, other.weight_);
    return *this;
  }
  ~quota_charge() {
    if (account_ != nullptr) account_->set(account_->get() - weight_);
  }

  std::size_t weight_on(const quota_account& account) const noexcept {
    return account_ == &account ? weight_ : 0;
  }

  /// The weight of an entry that keeps `cause`, which may be empty.
  static std::size_t weight_with(const error& cause) noexcept {
    return cause ? 1 + (cause.message().size() + cause.ranks().size_bytes()) / bytes : 1;
  }

  /// The weight of a context in a mesh of `size` peers.
  static std::size_t weight_of_context(int size) noexcept {
    return 2 + static_cast<std::size_t>(size) / 8;
  }

 private:
  quota_account* account_ = nullptr;
  std::size_t weight_ = 0;
};

}  // namespace convene::mesh
