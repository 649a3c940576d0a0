#pragma once

#include <convene/backend.hpp>

#include "nccl/api.hpp"

namespace convene::nccl {

/// Makes the calls for `op`, between ncclGroupStart and ncclGroupEnd. Returns the first error.
result make_calls(const api& nccl, handle raw, cuda_stream stream, const backend::operation& op);

}  // namespace convene::nccl
