#pragma once

// The library's own threads, and the exit's wait for those that nobody joins.

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

namespace convene::core {

/// The thread takes no signals. `name` is for debuggers, and has at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> work);

/// As `start_thread`, but detached: for work whose calls may never return.
void run_detached(const char* name, std::function<void()> work);

/// While the result is held, the process's exit waits, for a few seconds at most.
std::shared_ptr<void> delay_exit();

/// Waits until no result of `delay_exit` is held, or for `limit`.
void await_exit_delays(std::chrono::nanoseconds limit);

/// Makes the exit's wait come before the exit handlers of all that has been initialised so far.
void renew_exit_handler();

}  // namespace convene::core
