#pragma once

#include <memory>
#include <vector>

#include <convene/communicator.hpp>

#include "comm/closing_groups.hpp"
#include "comm/comm_state.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

class engine;

/// The communicators of an engine that this rank has yet to leave: the groups, and under each its
/// lanes. It opens, aborts and closes them, under the engine's lock.
class comm_tree {
 public:
  explicit comm_tree(engine& owner) noexcept;

  /// `hosts` has a number for each peer, equal for peers that share memory. Call it before
  /// `make_group`.
  void set_hosts(std::vector<int> hosts) noexcept { hosts_ = std::move(hosts); }

  /// From any thread: makes the state of a group with the members of `ctx`, for `add_group`.
  std::shared_ptr<comm_state> make_group(const mesh::context& ctx, std::uint64_t id,
                                         std::uint64_t epoch) const;
  void add_group(const std::shared_ptr<comm_state>& group, mesh::context& ctx);

  /// Makes and adds the group that a split or a shrink has formed.
  communicator open_group(mesh::context& formed, std::uint64_t epoch);

  /// Opens the lane's context and adds the lane. If its parent is closing, the lane stays closed.
  void add_lane(const std::shared_ptr<comm_state>& lane);
  std::shared_ptr<comm_state> open_private_lane(comm_state& parent);

  const core::list<comm_state, in_tree>& groups() const noexcept { return groups_; }

  /// These count the operations that a closing `comm` waits for. Removing the last may destroy it.
  void add_operation(comm_state& comm) noexcept {
    ++operations_;
    ++comm.operations;
  }
  void remove_operation(comm_state& comm) {
    --operations_;
    if (--comm.operations == 0 && comm.closing) advance_closing(comm);
  }
  std::size_t operations() const noexcept { return operations_; }

  /// Breaks `comm` and its lanes, on every rank.
  void abort(comm_state& comm, const error& cause);

  /// As `abort`, and the votes on `comm` then leave `rank` out. Does nothing once `comm` is left.
  void evict(comm_state& comm, int rank);

  /// Both leave `comm` once its operations have ended. Only `close` also leaves its lanes.
  void release(comm_state& comm);
  void close(comm_state& comm);

  /// Takes one bounded step towards closing every group. Requires a group, and no operations.
  void close_some();

  /// Returns true if a failure, a close or an abort has yet to reach all that it affects, in this
  /// tree or in the protocol. `sweep` takes one bounded step of this tree's share of that work.
  bool is_behind() const noexcept { return protocol_.sweeps.is_behind() || !sweeping_.empty(); }
  void sweep();

  /// Applies to `comm` now what unfinished sweeps would apply later, so that new operations see it.
  void bring_up_to_date(comm_state& comm);

  /// Takes the NCCL communicators of the groups that this rank has left towards their end. Returns
  /// true on any progress. The engine must keep running while the last group `awaits_teardowns`.
  bool poll_closing();
  bool awaits_teardowns() const noexcept { return awaits_teardowns_; }

  /// Called when the engine has failed. Closes every communicator, without using the protocol.
  void discard() noexcept;

 private:
  void add(const std::shared_ptr<comm_state>& comm, mesh::context& ctx) noexcept;
  void catch_up();
  void sweep_lanes(comm_state& comm);
  void inherit(comm_state& comm);
  void advance_closing(comm_state& comm);
  bool leave_gpus(comm_state& group);

  engine& engine_;
  mesh::protocol& protocol_;
  std::vector<int> hosts_;
  core::list<comm_state, in_tree> groups_;
  core::list<comm_state, mesh::in_sweep> sweeping_;
  closing_groups closing_;
  std::size_t operations_ = 0;  // The sum of every `comm_state::operations`.
  unsigned lanes_opened_ = 0;
  bool in_sweep_ = false;
  bool awaits_teardowns_ = false;
};

}  // namespace convene::comm
