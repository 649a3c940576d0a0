#pragma once

#include "cpu/call.hpp"

namespace convene::cpu {

class gloo_runtime;

/// Runs Gloo's algorithm for the call: any collective but `reduce_scatter`, in a group of more than
/// one rank. The call must have some elements, unless it is a `barrier` or `all_to_all_v`.
task run_on_gloo(call& c, gloo_runtime& runtime);

}  // namespace convene::cpu
