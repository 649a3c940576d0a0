#include "backend/faults.hpp"

#include <algorithm>

namespace convene::backends {
namespace {

bool is_chosen_from(const barrier_backend::selection& which, const backend::operation& op) {
  if (which.kind.value_or(op.kind) != op.kind) return false;
  if (which.communicator.value_or(op.communicator) != op.communicator) return false;
  if (which.rank) return *which.rank == op.rank;
  // With no rank selected, only one rank's part matches, so that the operation is counted once.
  if (op.kind == operation_kind::recv) return which.kind.has_value();
  return op.kind == operation_kind::send || op.rank == 0;
}

}  // namespace

void fault_plan::add(const barrier_backend::selection& which, fault what) {
  if (which.times > 0) rules_.push_back({which, std::move(what)});
}

fault fault_plan::take(const backend::operation& op) {
  fault sum;
  for (auto& [which, what] : rules_) {
    if (!is_chosen_from(which, op)) continue;
    if (which.skip > 0) {
      --which.skip;
      continue;
    }
    --which.times;
    sum.delay += std::clamp(what.delay, {}, forever - sum.delay);
    if (!sum.failure) sum.failure = what.failure;
  }
  std::erase_if(rules_, [](const rule& r) { return r.which.times == 0; });
  return sum;
}

}  // namespace convene::backends
