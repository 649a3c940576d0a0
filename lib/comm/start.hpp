#pragma once

// Chooses and starts the class of operation for each call that is not composed.

#include "comm/data_op.hpp"

namespace convene::comm {

/// Starts a collective, a send or a receive whose arguments are known to be good, on the slow path.
void start_data_op(op_start&& start, const mesh::signature& sig, data_path&& path);

/// As `start_data_op`, but through the backend, and after the setup of the group's GPUs, if any.
/// Rejects the call if the backend does not support it.
void start_offloaded(op_start&& start, const mesh::signature& sig, data_path&& path);

}  // namespace convene::comm
