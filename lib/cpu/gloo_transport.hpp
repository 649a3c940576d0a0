#pragma once

// Gloo's transport interface, on the mesh. Its waits park a fiber, which a coroutine awaits.

#include <functional>
#include <map>
#include <memory>

#include "cpu/call.hpp"
#include "cpu/fiber.hpp"
#include "cpu/gloo.hpp"

namespace convene::cpu {

class gloo_session;

/// What one rank's Gloo calls share.
class gloo_runtime {
 public:
  /// Runs `algorithm` on a fiber.
  task run(call& c, void (*algorithm)(gloo_session&));

  // The rest is for `gloo_session`.

  /// A Gloo context knows only a rank and a size, so groups that have those in common share one.
  const std::shared_ptr<gloo::Context>& context_for(int rank, int size);

  /// Gloo's contexts now make their buffers for `running`.
  void switch_to(gloo_session& running) noexcept { current_ = &running; }

  fiber_pool fibers;

 private:
  std::map<std::pair<int, int>, std::shared_ptr<gloo::Context>> contexts_;
  gloo_session* current_ = nullptr;  // Whose fiber is running.
};

/// One operation on its fiber. The waits throw if the operation is stopped.
class gloo_session {
 public:
  /// Says where a peer's message lies, in place of the offset that Gloo gives.
  using locator = std::function<const std::byte*(int peer)>;

  gloo_session(gloo_runtime& runtime, call& c, void (*algorithm)(gloo_session&));
  gloo_session(const gloo_session&) = delete;
  gloo_session& operator=(const gloo_session&) = delete;
  ~gloo_session();

  call& operation() const noexcept { return call_; }
  const std::shared_ptr<gloo::Context>& context() const noexcept { return context_; }

  /// Gloo takes no const memory, but never writes an input.
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer(const void* data, std::size_t size,
                                                         locator locate = {});

  /// On the fiber: parks it until `req` is done.
  void wait(const mesh::request& req);

  /// On the fiber: yields to the event loop.
  void yield() { park(nullptr); }

  /// From the coroutine: runs the fiber, and returns whether it has parked rather than ended.
  bool resume();

  /// What the fiber has parked for.
  call::awaiter awaited() const noexcept {
    return awaited_ != nullptr ? call_.wait({awaited_, 1}) : call_.yield();
  }

 private:
  void park(const mesh::request* awaited);

  gloo_runtime& runtime_;
  call& call_;
  const std::shared_ptr<gloo::Context>& context_;
  std::unique_ptr<fiber> fiber_;
  const mesh::request* awaited_ = nullptr;
  bool stopping_ = false;
};

}  // namespace convene::cpu
