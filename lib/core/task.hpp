#pragma once

#include <coroutine>
#include <exception>
#include <utility>

#include "core/pool.hpp"

namespace convene::core {

/// A lazy coroutine. Its first parameter must be a `Context&`, whose member `pool` supplies the
/// frame. The task owns the coroutine: destroying the task destroys it wherever it is suspended.
template <class Context>
class [[nodiscard]] basic_task {
 public:
  struct promise_type;
  using handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    template <class... Rest>
    static void* operator new(std::size_t size, Context& c, const Rest&... /*rest*/) {
      return pooled::operator new(size, c.pool);
    }
    static void operator delete(void* frame) noexcept { pooled::operator delete(frame); }

    struct return_to_parent : std::suspend_always {
      static std::coroutine_handle<> await_suspend(handle self) noexcept {
        return self.promise().parent;
      }
    };

    basic_task get_return_object() noexcept { return basic_task(handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static return_to_parent final_suspend() noexcept { return {}; }
    static void return_void() noexcept {}
    void unhandled_exception() noexcept { thrown = std::current_exception(); }

    std::coroutine_handle<> parent = std::noop_coroutine();
    std::exception_ptr thrown;
  };

  basic_task() noexcept = default;
  basic_task(basic_task&& other) noexcept : self_(std::exchange(other.self_, nullptr)) {}
  basic_task& operator=(basic_task other) noexcept {
    std::swap(self_, other.self_);
    return *this;
  }
  ~basic_task() {
    if (self_) self_.destroy();
  }

  /// Runs a top-level task up to its first suspension. Check `thrown` once it is `done`.
  void start() const { self_.resume(); }
  bool done() const noexcept { return self_ && self_.done(); }
  const std::exception_ptr& thrown() const noexcept { return self_.promise().thrown; }

  /// Awaiting an empty task completes at once.
  bool await_ready() const noexcept { return !self_; }
  handle await_suspend(std::coroutine_handle<> parent) const noexcept {
    self_.promise().parent = parent;
    return self_;
  }
  void await_resume() const {
    if (self_ && thrown()) std::rethrow_exception(thrown());
  }

 private:
  explicit basic_task(handle self) noexcept : self_(self) {}

  handle self_;
};

}  // namespace convene::core
