#include "async/sleeper.hpp"

#include <asio/post.hpp>

#include "async/poller.hpp"
#include "core/memory.hpp"

namespace convene::async {

/// Returns a pointer to the sleeper that shares the ownership of its poller.
std::shared_ptr<sleeper> sleeper::share() { return {owner_.shared_from_this(), this}; }

void sleeper::watch(int fd) {
  // The entry comes first: if adding it failed, a descriptor that held `fd` would close it.
  watched_.push_back({asio::posix::stream_descriptor(owner_.executor())});
  watched_.back().descriptor.assign(fd);
}

void sleeper::unwatch_all() noexcept {
  for (watched& w : watched_) {
    if (w.descriptor.is_open()) w.descriptor.release();
  }
}

std::function<void()> sleeper::make_waker() {
  return [weak = std::weak_ptr(share()), executor = owner_.executor()] {
    core::retry_allocation([&] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) self->on_wakeup_({});
      });
    });
  };
}

void sleeper::wait_for_descriptors() {
  for (watched& w : watched_) {
    if (!w.descriptor.is_open() || w.waiting) continue;
    w.descriptor.async_wait(
        asio::posix::descriptor_base::wait_read,
        [self = share(), &w](asio::error_code) { self->on_wakeup_({.source = &w}); });
    w.waiting = true;
  }
}

void sleeper::set_timer(core::time_point deadline) {
  // An early expiry costs less than setting the timer for every sleep.
  if (timer_set_ && timer_->expiry() <= deadline) return;
  timer_->expires_at(deadline);
  timer_set_ = false;
  timer_->async_wait([self = share()](asio::error_code) { self->on_wakeup_({.is_timer = true}); });
  timer_set_ = true;
  ++timer_waits_;
}

void sleeper::acknowledge(wakeup ended) noexcept {
  if (ended.source != nullptr) ended.source->waiting = false;
  if (ended.is_timer && --timer_waits_ == 0) timer_set_ = false;
}

void sleeper::shut_down() noexcept {
  unwatch_all();
  watched_.clear();
  timer_.reset();
}

}  // namespace convene::async
