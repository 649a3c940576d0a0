#include "link/window_reaper.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>

#include "core/threads.hpp"

namespace convene::link {
namespace {

// How long the destructor waits for the thread. It is enough unless there is memory to free, so the
// thread seldom outlives a communicator's `close`.
constexpr auto time_to_end = std::chrono::milliseconds(2);

}  // namespace

/// Shared with the thread, which may outlive the reaper. `mutex` guards `doing` and `stopping`.
struct window_reaper::state {
  enum class activity { closing, polling, ended };

  void run() {
    for (std::size_t open = peers.size(); open > 0 && begin(activity::polling);) {
      const int ready = poll(watched.data(), watched.size(), -1);
      begin(activity::closing);
      for (std::size_t i = 0; ready > 0 && i < peers.size(); ++i) {
        if (watched[2 * i].revents == 0 && watched[2 * i + 1].revents == 0) continue;
        watched[2 * i].fd = watched[2 * i + 1].fd = -1;
        peers[i].window->close();
        --open;
      }
    }
    for (const peer& p : peers) p.window->close();
    begin(activity::ended);
  }

  /// Records the thread's next activity. Returns false once the destructor has begun: the
  /// descriptors may then be closed, so the thread must not poll again.
  bool begin(activity next) {
    const std::lock_guard lock(mutex);
    if (next != activity::polling || !stopping) doing = next;
    changed.notify_one();
    return !stopping;
  }

  std::vector<peer> peers;
  std::vector<pollfd> watched;  // The socket and the process of each peer.

  std::mutex mutex;
  std::condition_variable changed;
  activity doing = activity::closing;
  bool stopping = false;
};

window_reaper::window_reaper(std::vector<peer> peers) : state_(std::make_shared<state>()) {
  state_->peers = std::move(peers);
  for (const peer& p : state_->peers) {
    state_->watched.push_back({.fd = p.socket, .events = POLLRDHUP, .revents = 0});
    state_->watched.push_back({.fd = p.process, .events = POLLIN, .revents = 0});
  }
  if (std::ranges::any_of(state_->peers, [](const peer& p) { return p.window->is_mapped(); })) {
    start();
    return;
  }
  for (const peer& p : state_->peers) {
    p.window->before_mapping = [this] {
      try {
        if (!thread_.joinable()) start();
        return true;
      } catch (const std::system_error&) {
        return false;  // No thread can be started, so the data goes through the ring instead.
      }
    };
  }
}

void window_reaper::start() {
  thread_ = core::start_thread("convene-reaper", [shared = state_] { shared->run(); });
}

window_reaper::~window_reaper() {
  for (const peer& p : state_->peers) p.window->before_mapping = nullptr;
  if (!thread_.joinable()) return;
  std::unique_lock lock(state_->mutex);
  state_->stopping = true;
  for (const peer& p : state_->peers) shutdown(p.socket, SHUT_RDWR);
  // The caller closes the descriptors next, so the thread must first be out of `poll`.
  state_->changed.wait(lock, [this] { return state_->doing != state::activity::polling; });
  const bool ended = state_->changed.wait_for(
      lock, time_to_end, [this] { return state_->doing == state::activity::ended; });
  lock.unlock();
  ended ? thread_.join() : thread_.detach();
}

}  // namespace convene::link
