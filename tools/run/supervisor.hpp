#pragma once

#include <csignal>

#include "options.hpp"

namespace convene::run {

/// The signal that the supervisor gets when its parent, the process that the user started, dies.
inline int parent_death_signal() noexcept { return SIGRTMIN; }

/// The signals that the launcher acts on. The caller of `supervise` has blocked them.
sigset_t handled_signals() noexcept;

/// Runs the ranks to their end, and returns the exit status.
int supervise(const options& opts);

}  // namespace convene::run
