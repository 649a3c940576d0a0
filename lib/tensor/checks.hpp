#pragma once

// Argument checks, shared so that every operation words its errors alike.

#include <convene/dtype.hpp>

#include "core/failure.hpp"
#include "tensor/kernels.hpp"

namespace convene::kernels {

inline error check_memory(const void* data, std::size_t count, dtype type, const char* name) {
  if (size_of(type) == 0) {
    return core::failure(errc::invalid_argument, "the {}'s dtype is {}, which is not one", name,
                         static_cast<int>(type));
  }
  if (data != nullptr || count == 0) return {};
  return core::failure(errc::invalid_argument, "the {} has {} elements at a null pointer", name,
                       count);
}

inline error check_reduction(reduce_op op) {
  if (op >= reduce_op::sum && op <= reduce_op::bit_xor) return {};
  return core::failure(errc::invalid_argument, "the reduction is {}, which is not one",
                       static_cast<int>(op));
}

inline error check_reduction(dtype type, reduce_op op) {
  if (error e = check_reduction(op)) return e;
  if (can_reduce(type, op)) return {};
  return core::failure(errc::unsupported, "{} cannot be reduced with {}", to_string(type),
                       to_string(op));
}

}  // namespace convene::kernels
