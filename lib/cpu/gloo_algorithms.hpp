#pragma once

#include "cpu/call.hpp"

namespace convene::cpu {

class gloo_runtime;
struct host_map;

/// Runs Gloo's algorithm for the call: any collective but `reduce_scatter`, in a group of more than
/// one rank. The call must have some elements, unless it is a `barrier` or `all_to_all_v`.
task run_on_gloo(call& c, gloo_runtime& runtime);

/// An `all_reduce` whose data crosses the network once for each host. The ranks of a host fold a
/// share each, reduce it with their counterparts on the other hosts through Gloo, and send the
/// result to the others on their host. It rounds more than once, so it is not for 16-bit floats.
task reduce_by_hosts(call& c, const host_map& map, gloo_runtime& gloo);

}  // namespace convene::cpu
