#pragma once

// Gloo's transport interface, implemented on the mesh. Gloo blocks, so it runs on a fiber. Where it
// would wait the fiber parks, and a coroutine awaits the request and then resumes the fiber.

#include <functional>
#include <map>
#include <memory>

#include "cpu/call.hpp"
#include "cpu/fiber.hpp"
#include "cpu/gloo.hpp"

namespace convene::cpu {

class gloo_session;

/// The fibers and Gloo contexts that one engine's sessions share.
class gloo_runtime {
 public:
  /// A Gloo context knows only a rank and a size, so groups that have those in common share one.
  const std::shared_ptr<gloo::Context>& context_for(int rank, int size);

  /// Called before a session's fiber runs, so that the buffers which Gloo creates belong to it.
  void switch_to(gloo_session& running) noexcept { current_ = &running; }

  fiber_pool fibers;

 private:
  std::map<std::pair<int, int>, std::shared_ptr<gloo::Context>> contexts_;
  gloo_session* current_ = nullptr;  // The session whose fiber is running.
};

/// Runs one call's Gloo algorithm on a fiber from the pool. If the session is destroyed early, the
/// `wait` or `yield` in which the fiber is parked throws.
class gloo_session {
 public:
  /// Returns the address of the message to or from `peer`, overriding the offset that Gloo gives.
  using locator = std::function<const std::byte*(int peer)>;

  gloo_session(gloo_runtime& runtime, call& c, void (*algorithm)(gloo_session&));
  gloo_session(const gloo_session&) = delete;
  gloo_session& operator=(const gloo_session&) = delete;
  ~gloo_session();

  call& operation() const noexcept { return call_; }
  const std::shared_ptr<gloo::Context>& context() const noexcept { return context_; }

  /// Wraps memory for Gloo. It casts `const` away, which is safe since Gloo never writes an input.
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer(const void* data, std::size_t size,
                                                         locator locate = {});

  /// On the fiber: parks it until `req` is done.
  void wait(const mesh::request& req);

  /// On the fiber: yields to the event loop.
  void yield() { park(nullptr); }

  /// From the coroutine: runs the fiber, and returns whether it has parked rather than ended.
  bool resume();

  /// What the coroutine must await before the next `resume`.
  call::awaiter awaited() const noexcept {
    return awaited_ != nullptr ? call_.wait({awaited_, 1}) : call_.yield();
  }

 private:
  void park(const mesh::request* awaited);

  gloo_runtime& runtime_;
  call& call_;
  const std::shared_ptr<gloo::Context>& context_;
  std::unique_ptr<fiber> fiber_;
  const mesh::request* awaited_ = nullptr;  // Null if the fiber has only yielded.
  bool stopping_ = false;
};

/// Runs `algorithm` in a session of its own.
task run_on_fiber(call& c, gloo_runtime& runtime, void (*algorithm)(gloo_session&));

}  // namespace convene::cpu
