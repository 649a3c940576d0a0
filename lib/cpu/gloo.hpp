#pragma once

// The only way to include Gloo. The library is linked to a copy in another namespace, so that it
// can share a process with PyTorch's own Gloo; see tools/private_gloo.py.

#define gloo glpN  // NOLINT(readability-identifier-naming)
#include <gloo/allgather.h>
#include <gloo/allgatherv.h>
#include <gloo/allreduce.h>
#include <gloo/alltoallv.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/context.h>
#include <gloo/gather.h>
#include <gloo/reduce.h>
#include <gloo/scatter.h>
#include <gloo/transport/context.h>
#include <gloo/transport/unbound_buffer.h>
#undef gloo

namespace convene::cpu {

namespace gloo = ::glpN;

}  // namespace convene::cpu
