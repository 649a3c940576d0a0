#pragma once

#include <convene/detail/op_args.hpp>
#include <convene/error.hpp>

#include "mesh/signature.hpp"

namespace convene::comm {

/// Why `rank` of `size` cannot make this call; empty if it can. `host_only`: there is no backend.
error validate(const detail::op_args& args, int rank, int size, bool host_only);

/// What the other ranks' calls must agree with.
mesh::signature signature_of(const detail::op_args& args, int rank) noexcept;

}  // namespace convene::comm
