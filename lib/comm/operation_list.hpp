#pragma once

#include <convene/detail/operation.hpp>

namespace convene::comm {

/// Operations in the order of their start, linked through the operations themselves.
class operation_list {
 public:
  bool empty() const noexcept { return oldest_ == nullptr; }
  detail::operation& oldest() const noexcept { return *oldest_; }

  void push(detail::operation& op) noexcept {
    op.older = newest_;
    (newest_ != nullptr ? newest_->newer : oldest_) = &op;
    newest_ = &op;
  }

  void erase(const detail::operation& op) noexcept {
    (op.older != nullptr ? op.older->newer : oldest_) = op.newer;
    (op.newer != nullptr ? op.newer->older : newest_) = op.older;
  }

 private:
  detail::operation* oldest_ = nullptr;
  detail::operation* newest_ = nullptr;
};

}  // namespace convene::comm
