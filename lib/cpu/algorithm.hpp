#pragma once

#include <memory>

#include "cpu/call.hpp"
#include "cpu/group_facts.hpp"

namespace convene::cpu {

class gloo_runtime;

enum class algorithm {
  gloo,
  exchange,
  barrier,
  doubling,
  reduce_at_receivers,
  reduce_in_shares,
  reduce_by_hosts,
};

/// Picks the algorithm for a collective. Ranks whose signatures agree choose alike.
algorithm choose(const group_facts& group, const mesh::signature& sig) noexcept;

/// Which buffers this rank had best expose for single-copy reads. The other ranks need not know.
mesh::operation::exposure exposure_for(const detail::op_args& args, int rank) noexcept;

/// Starts one rank's collectives.
class algorithms {
 public:
  algorithms() noexcept;
  ~algorithms();

  /// `group` outlives the task.
  task make(const group_facts& group, const mesh::signature& sig, call& c);

 private:
  gloo_runtime& gloo();

  std::unique_ptr<gloo_runtime> gloo_;  // Made when first needed.
};

}  // namespace convene::cpu
