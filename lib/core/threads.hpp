#pragma once

// For threads that nobody joins, because the calls that they make may never return.

#include <chrono>
#include <functional>
#include <memory>

namespace convene::core {

/// The thread takes no signals. `name` is for debuggers, and has at most 15 characters.
void run_detached(const char* name, std::function<void()> work);

/// While it is held, the process's exit waits, for a few seconds at most.
std::shared_ptr<void> delay_exit();

/// Waits until none is held, or for `limit`.
void await_exit_delays(std::chrono::nanoseconds limit);

/// Makes the exit's wait come before the exit handlers of all that has been initialised so far.
void renew_exit_handler();

}  // namespace convene::core
