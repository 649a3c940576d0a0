#pragma once

#include <convene/batch.hpp>
#include <convene/detail/op_args.hpp>
#include <convene/error.hpp>

#include "mesh/signature.hpp"

namespace convene::comm {

/// Checks the arguments of a collective, a send or a receive on rank `rank` of `size`, and returns
/// the first error, if any. `host_only` is true if there is no backend to take device buffers.
error validate(const detail::op_args& args, int rank, int size, bool host_only);

/// The checks for overlaps that `validate` leaves out if a buffer is strided. They may take long.
error validate_layouts(const detail::op_args& args, int rank, int size);

/// Checks a batch's buffers and peers, in a group of `size`. It allocates only to report an error,
/// or if a buffer is strided.
error validate(const batch& transfers, int size);

/// Returns the call's signature, which the other ranks' calls must match.
mesh::signature signature_of(const detail::op_args& args, int rank) noexcept;

}  // namespace convene::comm
