#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include <boost/context/detail/fcontext.hpp>

namespace convene::cpu {

/// A stack on which a blocking function can be parked. It runs one function after another, on
/// whichever thread resumes it.
///
/// It is built on Boost.Context's bare switch, because the sanitizers must be told of each switch
/// with no call in between, and Boost 1.74's `fiber` has no hook for that.
class fiber {
 public:
  /// `guarded` puts an inaccessible page at the end of the stack, to catch an overflow.
  explicit fiber(bool guarded);
  fiber(const fiber&) = delete;
  fiber& operator=(const fiber&) = delete;
  /// Requires that no function is parked.
  ~fiber();

  /// Sets the function that the next `resume` starts.
  void assign(std::function<void()> body) noexcept { body_ = std::move(body); }

  /// Whether the function has yet to return or throw.
  bool active() const noexcept { return static_cast<bool>(body_); }

  /// Runs the function until it parks or ends. Returns what it threw, if anything.
  std::exception_ptr resume() noexcept;

  /// Called by the function: suspends it, and makes `resume` return. Never call it inside a `catch`
  /// block, since the exception being handled is recorded by the thread and not the fiber.
  void park() noexcept;

 private:
  [[noreturn]] static void entry(boost::context::detail::transfer_t from) noexcept;

  std::byte* stack_;
  boost::context::detail::fcontext_t inside_;
  boost::context::detail::fcontext_t outside_ = nullptr;
  std::function<void()> body_;
  std::exception_ptr thrown_;

  // For the sanitizers.
  [[maybe_unused]] const void* outside_stack_ = nullptr;
  [[maybe_unused]] std::size_t outside_size_ = 0;
  [[maybe_unused]] void* inside_id_ = nullptr;
  [[maybe_unused]] void* outside_id_ = nullptr;
};

/// Keeps a few fibers for reuse.
class fiber_pool {
 public:
  std::unique_ptr<fiber> take();
  void recycle(std::unique_ptr<fiber> idle) noexcept;

 private:
  std::vector<std::unique_ptr<fiber>> idle_;
  std::size_t taken_ = 0;
};

}  // namespace convene::cpu
