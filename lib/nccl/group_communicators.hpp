#pragma once

#include <map>
#include <memory>

#include "nccl/launch_thread.hpp"

namespace convene::nccl {

/// One group's communicators on this rank: the whole group's, and those for transfers with one peer
/// that were made before it. Destroying this closes them all.
class group_communicators {
 public:
  /// `thread` and `chosen` must outlive it. `world` is for `communicator::world`.
  group_communicators(launch_thread& thread, const settings& chosen, const void* world, int rank,
                      int size) noexcept
      : thread_(thread), settings_(chosen), world_(world), rank_(rank), size_(size) {}
  group_communicators(const group_communicators&) = delete;
  group_communicators& operator=(const group_communicators&) = delete;
  ~group_communicators();

  /// Makes the task for `op`. The ranks start operations in one order, so both ends of a transfer
  /// choose the same communicator for it.
  task_ptr make_task(backend::operation op);

  const std::shared_ptr<communicator>& whole();

  template <class Visit>
  void for_each(Visit visit) const {
    if (whole_) visit(whole_);
    for (const auto& entry : pairs_) visit(entry.second);
  }

 private:
  const std::shared_ptr<communicator>& shared_with(int peer);

  launch_thread& thread_;
  const settings& settings_;
  const void* const world_;
  const int rank_;
  const int size_;
  std::shared_ptr<communicator> whole_;
  bool has_whole_ = false;                              // Its initialisation has been started.
  std::map<int, std::shared_ptr<communicator>> pairs_;  // By the other rank, which may be this one.
};

}  // namespace convene::nccl
