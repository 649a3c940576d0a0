#pragma once

// How a group's NCCL communicator is made: rank 0 makes NCCL's unique id, the mesh broadcasts it,
// and every rank initialises with it. The first and the last step come to the launch thread as
// tasks, so that they take a place in the GPU's order like any operation.

#include <vector>

#include "nccl/task.hpp"

namespace convene::nccl {

std::vector<backends::setup_step> bootstrap_steps();

/// Hands a step to the communicator's lifecycle thread.
void begin_bootstrap_step(const task& step);

/// Returns whether the lifecycle thread has done the step. If so, the caller finishes the task.
bool poll_bootstrap_step(const task& step);

}  // namespace convene::nccl
