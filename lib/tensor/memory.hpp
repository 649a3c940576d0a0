#pragma once

#include <convene/tensor.hpp>

namespace convene::kernels {

/// A host tensor for the caller to fill. Zeroing a large one could stall the loop.
tensor uninitialised(dtype type, const shape& extents);

}  // namespace convene::kernels
