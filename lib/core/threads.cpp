#include "core/threads.hpp"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/clock.hpp"

namespace convene::core {
namespace {

/// Counts the holders of `delay_exit`'s results.
struct exit_latch {
  /// The latch is never destroyed, since a thread may outlast the wait at exit.
  static exit_latch& only() {
    static exit_latch& latch = *new exit_latch;
    return latch;
  }

  static void wait_at_exit() {
    if (getpid() != only().process) return;  // A forked child has none of the threads.
    // Static, so that all registrations of this handler share one time limit.
    static const time_point deadline = clock::now() + std::chrono::seconds(5);
    await_exit_delays(deadline - clock::now());
  }

  const pid_t process = getpid();
  std::mutex mutex;
  std::condition_variable released;
  int holders = 0;
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> work) {
  return std::thread([name, work = std::move(work)] {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), name);
    work();
  });
}

void run_detached(const char* name, std::function<void()> work) {
  start_thread(name, std::move(work)).detach();
}

std::shared_ptr<void> delay_exit() {
  exit_latch& latch = exit_latch::only();
  const std::lock_guard lock(latch.mutex);
  ++latch.holders;
  return {&latch, [](exit_latch* held) {
            const std::lock_guard releasing(held->mutex);
            if (--held->holders == 0) held->released.notify_all();
          }};
}

void await_exit_delays(std::chrono::nanoseconds limit) {
  exit_latch& latch = exit_latch::only();
  std::unique_lock lock(latch.mutex);
  latch.released.wait_for(lock, limit, [&latch] { return latch.holders == 0; });
}

void renew_exit_handler() {
  exit_latch::only();
  static_cast<void>(std::atexit(exit_latch::wait_at_exit));
}

}  // namespace convene::core
