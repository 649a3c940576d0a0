#pragma once

#include <convene/backend.hpp>

#include "nccl/api.hpp"

namespace convene::nccl {

// These make the calls for an operation or a batch, and return the first error. If there may be
// several, the caller must be between ncclGroupStart and ncclGroupEnd.
result make_calls(const api& nccl, handle raw, cuda_stream stream, const backend::operation& op);
result make_calls(const api& nccl, handle raw, cuda_stream stream,
                  std::span<const batch::entry> transfers);
result make_calls(const api& nccl, handle raw, cuda_stream stream, const backend::operation& op,
                  const backends::preparation& prepared);

}  // namespace convene::nccl
