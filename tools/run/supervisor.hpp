#pragma once

#include <csignal>

#include "options.hpp"

namespace convene::run {

/// Tells the supervisor that the process that the user started has died.
inline int parent_death_signal() noexcept { return SIGRTMIN; }

/// The signals that the launcher acts on. The caller of `supervise` has blocked them.
sigset_t handled_signals() noexcept;

/// Runs the ranks to their end, and returns the exit status.
int supervise(const options& opts);

}  // namespace convene::run
