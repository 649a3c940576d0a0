#pragma once

#include <utility>

namespace convene::core {

/// Sets the result of `detail::is_dropping` on this thread, until the scope is destroyed.
class drop_scope {
 public:
  explicit drop_scope(bool dropping) noexcept : outer_(std::exchange(active, dropping)) {}
  drop_scope(const drop_scope&) = delete;
  drop_scope& operator=(const drop_scope&) = delete;
  ~drop_scope() { active = outer_; }

  static bool is_active() noexcept { return active; }

 private:
  static inline thread_local bool active = false;
  bool outer_;
};

}  // namespace convene::core
