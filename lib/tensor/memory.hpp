#pragma once

#include <convene/tensor.hpp>

namespace convene::kernels {

/// Allocates a host tensor without zeroing it, which for a large one could stall the progress loop.
tensor uninitialised(dtype type, const shape& extents);

}  // namespace convene::kernels
