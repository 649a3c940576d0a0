#pragma once

#include <dlpack/dlpack.h>

#include <convene/dtype.hpp>

namespace convene::kernels {

/// Throws `exception` (`unsupported`) if convene has no such dtype.
dtype import_dtype(DLDataType given);
/// Throws `exception` (`unsupported`) if DLPack has no such type.
DLDataType export_dtype(dtype type);

}  // namespace convene::kernels
