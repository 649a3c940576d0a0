#pragma once

// Starts the library's own threads, and makes the process's exit wait for detached ones.

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

namespace convene::core {

/// Starts a thread that blocks all signals but faults. `name`, for debuggers, has at most 15 bytes.
std::thread start_thread(const char* name, std::function<void()> work);

/// As `start_thread`, but detached: for work whose calls may never return.
void run_detached(const char* name, std::function<void()> work);

/// While the result is held, `exit` waits for up to 5 s, if `renew_exit_handler` has been called.
std::shared_ptr<void> delay_exit();

/// Waits until no result of `delay_exit` is held, but at most for `limit`.
void await_exit_delays(std::chrono::nanoseconds limit);

/// Registers the `atexit` handler that waits for `delay_exit`'s holders. Handlers run in reverse
/// order, so call this again after initialising a library that must outlast the wait.
void renew_exit_handler();

}  // namespace convene::core
