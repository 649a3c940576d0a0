#pragma once

#include <map>
#include <optional>

#include "comm/backend_setup.hpp"
#include "comm/comm_state.hpp"

namespace convene::comm {

/// The NCCL communicators of one group on a rank that has a GPU. It is used under the engine's
/// lock.
///
/// The whole group's is made for its first device collective. Until then, two ranks that transfer
/// device tensors get one of their own, since the other members may be idle, gone, or without a
/// GPU. Their setups run on an internal lane, outside the order of the user's operations.
class device_group {
 public:
  /// `of` has just joined the `comm_tree`.
  device_group(comm::engine& owner, comm_state& of);

  /// Returns the setup that an operation has to wait for, or null. It may have failed.
  /// `via_backend` is false for a barrier, which waits only for a setup that `is_eager`.
  backend_setup* setup_for(const detail::op_args& args, bool via_backend);

  /// Makes `op` runnable when any setup's step next ends.
  void wake_after_step(comm_op& op) noexcept;
  void wake_waiters() noexcept;

  /// The lowest rank of the group that has no GPU.
  std::optional<int> member_without_gpu() const noexcept { return member_without_gpu_; }

  /// It outlasts the group's own context, which the group's lanes may do too.
  mesh::context& lane() const noexcept { return lane_; }

  // The rest is for when the group and its lanes have no operations, and accept none.

  /// Tells the other members that this rank is done with the group. Returns false instead if there
  /// is no healthy communicator to tear down.
  bool begin_closing();

  /// Tears down each communicator whose participants have all begun closing. Returns false once
  /// there is nothing left to wait for.
  bool continue_closing();

  /// Cancels the teardowns that can be. Returns true if none is in progress.
  bool stop_closing();

  /// Leaves the internal contexts. Call it last, when no teardown is in progress.
  void leave();

  comm::engine& engine;
  comm_state& group;
  backend_setup whole;

 private:
  template <class Visit>
  void for_each_setup(Visit visit);

  mesh::context& lane_;
  mesh::context* closing_ = nullptr;    // Each member opens it when it begins closing.
  std::map<int, backend_setup> pairs_;  // By the other rank.
  core::list<comm_op, in_comm> waiting_;
  std::optional<int> member_without_gpu_;
};

}  // namespace convene::comm
