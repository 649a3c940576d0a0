#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "link/arena_window.hpp"

namespace convene::link {

/// Owns a thread that closes each peer's `arena_window` once the link to that peer has ended. The
/// engine cannot do that: freeing a dead rank's memory takes too long, and an idle engine would not
/// notice the death.
///
/// The thread starts only when a window is first mapped, because a second thread makes every lock
/// and reference count in the process slower, by a fifth of a small operation's time.
class window_reaper {
 public:
  struct peer {
    std::shared_ptr<arena_window> window;
    int socket;   ///< The link's socket. The window is closed when either end shuts it down.
    int process;  ///< The peer's pidfd, or -1.
  };

  /// The descriptors must stay open as long as this object.
  explicit window_reaper(std::vector<peer> peers);
  window_reaper(const window_reaper&) = delete;
  window_reaper& operator=(const window_reaper&) = delete;

  /// If the thread has started, shuts down the sockets so that it closes all the windows. Waits
  /// only briefly for that, and then detaches the thread.
  ~window_reaper();

 private:
  struct state;

  void start();

  std::shared_ptr<state> state_;
  std::thread thread_;
};

}  // namespace convene::link
