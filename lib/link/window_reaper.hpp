#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "link/arena_window.hpp"

namespace convene::link {

/// A thread that closes each peer's window once that peer has gone. The loop cannot do it: freeing
/// a dead rank's memory takes too long, and an idle loop would not learn of the death.
///
/// The thread starts only when a window is mapped. A second thread makes every lock and reference
/// count in the process dearer, by a fifth of a small operation's time.
class window_reaper {
 public:
  struct peer {
    std::shared_ptr<arena_window> window;
    int socket;   ///< Either end may shut it down.
    int process;  ///< A pidfd, or -1.
  };

  /// The descriptors must stay open as long as this object.
  explicit window_reaper(std::vector<peer> peers);
  window_reaper(const window_reaper&) = delete;
  window_reaper& operator=(const window_reaper&) = delete;

  /// Shuts down the sockets. The thread then closes their windows, which this awaits only briefly.
  ~window_reaper();

 private:
  struct state;

  void start();

  std::shared_ptr<state> state_;
  std::thread thread_;
};

}  // namespace convene::link
