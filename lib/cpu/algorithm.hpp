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

/// Picks the algorithm for a collective. Ranks with equal signatures pick the same one.
algorithm choose(const group_facts& group, const mesh::signature& sig) noexcept;

/// Which buffers this rank should expose for single-copy reads. Ranks may decide differently.
mesh::operation::exposure exposure_for(const detail::op_args& args, int rank) noexcept;

/// Makes the algorithms for one engine's collectives, and owns the Gloo state that they share.
class algorithms {
 public:
  algorithms() noexcept;
  ~algorithms();

  /// Returns the chosen algorithm, not yet started. `group` and `c` must outlive the task.
  task make(const group_facts& group, const mesh::signature& sig, call& c);

 private:
  gloo_runtime& gloo();

  std::unique_ptr<gloo_runtime> gloo_;  // Made when first needed.
};

}  // namespace convene::cpu
