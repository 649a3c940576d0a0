#pragma once

// Which class of operation carries out each call that is not composed.

#include "comm/data_op.hpp"

namespace convene::comm {

/// Starts a collective, a send or a receive whose arguments are known to be good, on the slow path.
void start_data_op(op_start&& start, const mesh::signature& sig, data_path&& path);

/// The same through the backend, unless that does not support it. It sets `path.via_backend`, and
/// makes the operation wait for its group's GPUs.
void start_offloaded(op_start&& start, const mesh::signature& sig, data_path&& path);

}  // namespace convene::comm
