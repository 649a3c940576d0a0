#pragma once

#include <memory>
#include <vector>

#include "comm/comm_state.hpp"

namespace convene::comm {

/// Keeps the groups that this rank has left, until their NCCL communicators can be destroyed at a
/// place in the GPU's order. That needs every participant to have left too. The wait is no
/// operation, so it keeps neither a `close` nor the executor's `run` from returning.
class closing_groups {
 public:
  /// Call when `group` and its lanes have been left. Either keeps the group, or resets its `gpus`.
  void add(const std::shared_ptr<comm_state>& group);

  /// Returns true if a group has been let go.
  bool poll();

  /// Call before the engine's last group leaves, since the links close after that. Lets every
  /// group go, and returns true; or returns false if a teardown is too far along to cancel.
  bool try_clear();

  /// Called when the engine has failed. Lets every group go, without using the protocol.
  void discard() noexcept;

 private:
  std::vector<std::shared_ptr<comm_state>> groups_;
};

}  // namespace convene::comm
