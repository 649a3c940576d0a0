#pragma once

#include <convene/detail/request.hpp>
#include <convene/error.hpp>

#include "mesh/signature.hpp"

namespace convene::comm {

/// Why `rank` of `size` cannot make this call; empty if it can. `host_only`: there is no backend.
error validate(const detail::request& args, int rank, int size, bool host_only);

/// What the other ranks' calls must agree with.
mesh::signature signature_of(const detail::request& args, int rank) noexcept;

}  // namespace convene::comm
