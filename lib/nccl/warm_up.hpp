#pragma once

#include <cstddef>
#include <vector>

namespace convene::nccl {

class communicator;

/// What a queue's communicator connects before its first turn.
struct warm_up_plan {
  std::size_t max_bytes = 0;
  std::vector<bool> peers;  ///< By rank. Both ends of a pair have each other, and a rank itself.
};

/// Runs each kind of call that `plan` allows, and waits for the GPU. It blocks for the other ranks,
/// so it needs a thread of its own. A failure fails `comm`.
void warm_up(communicator& comm, const warm_up_plan& plan) noexcept;

}  // namespace convene::nccl
