// A service whose main loop is poll(2), with no coroutines. Its replicas share a quota: each serves
// requests, and they keep adding up their counts until it is spent. convene runs on a progress
// thread. Futures serve where the service may block, and callbacks inside the loop, where it may
// not.
//
//   convene-run -n 3 poll_loop

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstdio>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include <asio/thread_pool.hpp>
#include <asio/use_future.hpp>

#include <convene/connect.hpp>

namespace {

/// Hands work from other threads to the main loop. Most event loops have such a thing already.
class mailbox {
 public:
  mailbox() : doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (doorbell_ < 0) throw std::system_error(errno, std::system_category(), "eventfd");
  }
  ~mailbox() { close(doorbell_); }

  int descriptor() const { return doorbell_; }

  void post(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    eventfd_write(doorbell_, 1);
  }

  void run_all() {
    std::unique_lock lock(mutex_);
    eventfd_t rings = 0;
    eventfd_read(doorbell_, &rings);
    const auto batch = std::exchange(queue_, {});
    lock.unlock();
    for (const auto& work : batch) work();
  }

 private:
  int doorbell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> queue_;
};

void serve(const convene::communicator& world, mailbox& inbox, long quota) {
  long served = 0;
  long total = 0;  // The all-reduce's, while `counting`.
  bool counting = false;
  convene::error failure;

  // All ranks see the same totals, so all stop after the same all-reduce.
  while (counting || total < quota) {
    pollfd event{.fd = inbox.descriptor(), .events = POLLIN, .revents = 0};
    // A quiet millisecond stands in for a request on one of the service's own sockets.
    if (poll(&event, 1, 1) != 0) {
      inbox.run_all();
      if (failure) throw convene::exception(failure);
      continue;
    }
    ++served;
    if (std::exchange(counting, true)) continue;
    total = served;
    const std::span buffer(&total, 1);
    world.all_reduce(buffer, buffer, [&](const convene::error& e) {
      // This is the progress thread, which must neither block nor touch the loop's state.
      inbox.post([&, e] {
        failure = e;
        counting = false;
      });
    });
  }
  std::printf("rank %d served %ld; it stopped at a total of %ld, for a quota of %ld\n",
              world.rank(), served, total, quota);
}

}  // namespace

int main() try {
  mailbox inbox;  // It outlives the thread that posts to it.
  asio::thread_pool progress(1);
  const convene::communicator world =
      convene::connect(progress.get_executor(), convene::config::from_environment(),
                       asio::use_future)
          .get();

  long quota = world.rank() == 0 ? 300 : 0;
  world.broadcast(std::span(&quota, 1), 0, asio::use_future).get();
  serve(world, inbox, quota);
  world.close(asio::use_future).get();
  progress.join();
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
