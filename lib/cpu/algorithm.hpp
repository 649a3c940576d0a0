#pragma once

#include <memory>

#include <convene/settings.hpp>

#include "cpu/task.hpp"

namespace convene::cpu {

class gloo_runtime;

enum class algorithm { gloo, exchange, barrier, reduce_at_receivers, reduce_in_shares };

/// What every rank knows alike about the group.
struct group_facts {
  int size = 1;
  bool one_host = true;  ///< No pair of ranks is linked by TCP.
  algorithm_kind preference = algorithm_kind::automatic;
};

/// The table. Ranks whose signatures agree choose alike.
algorithm choose(const group_facts& group, const mesh::signature& sig) noexcept;

/// Starts one rank's collectives.
class algorithms {
 public:
  algorithms() noexcept;
  ~algorithms();

  task make(algorithm chosen, call& c);

 private:
  std::unique_ptr<gloo_runtime> gloo_;  // Made when first needed.
};

}  // namespace convene::cpu
