#include "link/window_reaper.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "core/threads.hpp"

namespace convene::link {
namespace {

// Enough for the thread to end unless it has memory to free, so that little outlasts a `close`.
constexpr auto time_to_end = std::chrono::milliseconds(2);

}  // namespace

struct window_reaper::state {
  void watch(int fd, std::uint32_t what, arena_window* window) const {
    epoll_event event{.events = what | EPOLLONESHOT, .data = {.ptr = window}};
    if (epoll_ctl(events.get(), EPOLL_CTL_ADD, fd, &event) != 0)
      core::raise_errno("cannot watch a shared-memory link");
  }

  void run() {
    std::unique_lock lock(mutex);
    while (!stopping) {
      waiting = true;
      lock.unlock();
      epoll_event event{};
      const int count = epoll_wait(events.get(), &event, 1, -1);
      lock.lock();
      waiting = false;
      changed.notify_one();
      lock.unlock();
      if (count == 1 && event.data.ptr != nullptr)
        static_cast<arena_window*>(event.data.ptr)->close();
      lock.lock();
    }
    lock.unlock();
    for (const peer& p : peers) p.window->close();
    lock.lock();
    ended = true;
    changed.notify_one();
  }

  std::vector<peer> peers;
  core::descriptor events{epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set"};
  core::descriptor stop{eventfd(0, EFD_CLOEXEC), "cannot create an eventfd"};

  std::mutex mutex;
  std::condition_variable changed;
  bool stopping = false;
  bool waiting = false;  // On the descriptors.
  bool ended = false;
};

window_reaper::window_reaper(std::vector<peer> peers) : state_(std::make_shared<state>()) {
  state_->peers = std::move(peers);
  state_->watch(state_->stop.get(), EPOLLIN, nullptr);
  for (const peer& p : state_->peers) {
    state_->watch(p.socket, EPOLLRDHUP, p.window.get());
    if (p.process >= 0) state_->watch(p.process, EPOLLIN, p.window.get());
  }
  thread_ = core::start_thread("convene-reaper", [shared = state_] { shared->run(); });
}

window_reaper::~window_reaper() {
  std::unique_lock lock(state_->mutex);
  state_->stopping = true;
  eventfd_write(state_->stop.get(), 1);
  state_->changed.wait(lock, [this] { return !state_->waiting; });
  state_->events = {};
  state_->stop = {};
  const bool ended = state_->changed.wait_for(lock, time_to_end, [this] { return state_->ended; });
  lock.unlock();
  ended ? thread_.join() : thread_.detach();
}

}  // namespace convene::link
