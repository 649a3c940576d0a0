#include "cpu/fiber.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "core/failure.hpp"
#include "core/sanitizers.hpp"

#ifdef CONVENE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif
#ifdef CONVENE_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#endif

namespace convene::cpu {
namespace {

namespace context = boost::context::detail;

// Gloo needs 6 KiB. The rest is for unwinding and signal handlers, and costs nothing until touched.
constexpr std::size_t stack_size = std::size_t{256} << 10;
constexpr std::size_t max_idle = 64;
// A guard page splits a mapping in two, and by default a process may have only 65,530 mappings.
constexpr std::size_t max_guarded = 1024;

std::byte* map_stack(bool guarded) {
  void* stack = mmap(nullptr, stack_size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) core::raise_errno("cannot map a stack");
  if (guarded) mprotect(stack, static_cast<std::size_t>(getpagesize()), PROT_NONE);
  return static_cast<std::byte*>(stack);
}

}  // namespace

fiber::fiber(bool guarded)
    : stack_(map_stack(guarded)),
      inside_(context::make_fcontext(stack_ + stack_size, stack_size, entry)) {
#ifdef CONVENE_THREAD_SANITIZER
  inside_id_ = __tsan_create_fiber(0);
#endif
}

fiber::~fiber() {
#ifdef CONVENE_ADDRESS_SANITIZER
  ASAN_UNPOISON_MEMORY_REGION(stack_, stack_size);
#endif
#ifdef CONVENE_THREAD_SANITIZER
  __tsan_destroy_fiber(inside_id_);
#endif
  munmap(stack_, stack_size);
}

std::exception_ptr fiber::resume() noexcept {
#ifdef CONVENE_ADDRESS_SANITIZER
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, stack_, stack_size);
#endif
#ifdef CONVENE_THREAD_SANITIZER
  outside_id_ = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(inside_id_, 0);
#endif
  inside_ = context::jump_fcontext(inside_, this).fctx;
#ifdef CONVENE_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
  return std::exchange(thrown_, nullptr);
}

void fiber::park() noexcept {
#ifdef CONVENE_ADDRESS_SANITIZER
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, outside_stack_, outside_size_);
#endif
#ifdef CONVENE_THREAD_SANITIZER
  __tsan_switch_to_fiber(outside_id_, 0);
#endif
  outside_ = context::jump_fcontext(outside_, nullptr).fctx;
#ifdef CONVENE_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(fake_stack, &outside_stack_, &outside_size_);
#endif
}

void fiber::entry(context::transfer_t from) noexcept {
  fiber& self = *static_cast<fiber*>(from.data);
  self.outside_ = from.fctx;
#ifdef CONVENE_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(nullptr, &self.outside_stack_, &self.outside_size_);
#endif
  while (true) {
    try {
      self.body_();
    } catch (...) {
      self.thrown_ = std::current_exception();
    }
    self.body_ = nullptr;
    self.park();
  }
}

std::unique_ptr<fiber> fiber_pool::take() {
  idle_.reserve(max_idle);  // So that `recycle` never allocates.
  if (idle_.empty()) idle_.push_back(std::make_unique<fiber>(taken_ < max_guarded));
  std::unique_ptr<fiber> taken = std::move(idle_.back());
  idle_.pop_back();
  ++taken_;
  return taken;
}

void fiber_pool::recycle(std::unique_ptr<fiber> idle) noexcept {
  --taken_;
  if (idle_.size() < max_idle) idle_.push_back(std::move(idle));
}

}  // namespace convene::cpu
