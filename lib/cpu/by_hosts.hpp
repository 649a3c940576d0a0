#pragma once

#include "cpu/call.hpp"
#include "cpu/group_facts.hpp"

namespace convene::cpu {

class gloo_runtime;

/// An `all_reduce` whose data crosses the network once for each host. The ranks of a host fold a
/// share each, reduce it with their counterparts on the other hosts through Gloo, and send the
/// result to their neighbours. Each stage rounds, so it is not for 16-bit floats.
task reduce_by_hosts(call& c, const host_map& map, gloo_runtime& gloo);

}  // namespace convene::cpu
