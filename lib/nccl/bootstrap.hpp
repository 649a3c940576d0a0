#pragma once

// The steps that make and destroy an NCCL communicator. They come to the launch thread as tasks, so
// that they take a place in the GPU's order like any operation.

#include "nccl/task.hpp"

namespace convene::nccl {

/// Hands a step to the communicator's lifecycle thread.
void begin_bootstrap_step(const task& step);

/// Returns whether the lifecycle thread has done the step. If so, the caller finishes the task.
bool poll_bootstrap_step(const task& step);

}  // namespace convene::nccl
