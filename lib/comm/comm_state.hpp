#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "backend/dispatcher.hpp"
#include "cpu/algorithm.hpp"
#include "mesh/context.hpp"

namespace convene::comm {

class comm_op;
class device_group;
struct in_comm;
struct in_tree;

/// The error of an operation that was in progress when `rank`'s executor was destroyed.
error has_left(int rank);

/// This rank's state for one communicator: a lane, or a *group* (the world, a split or a shrink).
class comm_state : public mesh::hook<in_tree>, public mesh::hook<mesh::in_sweep> {
 public:
  comm_state(std::shared_ptr<const mesh::group> members, cpu::group_facts known,
             std::uint64_t identity, std::uint64_t generation) noexcept;

  /// Lane `which` of `of`. Throws `exception` if that lane is still held, or lanes nest too deep.
  comm_state(std::shared_ptr<comm_state> of, std::uint64_t which);

  /// A private lane of `of`, for the collectives of one composed operation.
  explicit comm_state(std::shared_ptr<comm_state> of) noexcept;
  ~comm_state();

  /// From any thread: returns the `T` that the communicator's object stores share, making one if
  /// none is alive. Every caller must name the same `T`.
  template <class T>
  std::shared_ptr<T> share_store() {
    const std::lock_guard lock(mutex_);
    auto found = std::static_pointer_cast<T>(store_.lock());
    if (!found) store_ = found = std::make_shared<T>();
    return found;
  }

  /// From any thread: frees this lane's number, so that the parent's `lane` accepts it again.
  void release_id() noexcept;

  /// A group's `depth` is 0. A lane's is one more than its parent's, up to `max_depth`.
  static constexpr int max_depth = mesh::context::max_depth;
  int depth() const noexcept { return depth_; }

  /// This communicator if it is a group, and otherwise the group that it is a lane of.
  const comm_state& root() const noexcept { return parent ? parent->root() : *this; }

  error has_been_closed() const {
    return error(errc::closed, "the communicator has been closed", {ranks->rank()});
  }

  /// Under the engine's lock, while `ctx` is set: returns true if every operation on it must fail.
  bool is_broken() const noexcept { return static_cast<bool>(ctx->health.broken()); }

  /// Under the engine's lock: the sequence number that an operation of `kind` would take now.
  std::optional<std::uint64_t> next_sequence(detail::op_kind kind) const noexcept {
    const bool takes_one =
        has_trait(kind, detail::op_trait::collective | detail::op_trait::has_prologue);
    return takes_one && ctx != nullptr ? std::optional(ctx->collectives.started()) : std::nullopt;
  }

  const std::shared_ptr<const mesh::group> ranks;
  const cpu::group_facts facts;
  const std::shared_ptr<comm_state> parent;  ///< Only a lane has one.
  const std::uint64_t number = 0;            ///< A lane's number under its parent.
  const std::uint64_t id;
  const std::uint64_t epoch;
  std::atomic<bool> gpus_ready{false};  ///< The whole group has an NCCL communicator.

  // The rest of what is public is guarded by the engine's lock.

  mesh::context* ctx = nullptr;  ///< Null once this rank has left the communicator.
  /// If set, it accepts no operations, and this rank leaves it once those in progress have ended.
  /// It is also set before the communicator joins the `comm_tree`.
  bool closing = true;
  std::size_t operations = 0;  ///< How many are in progress, apart from `background` ones.
  std::size_t admitted = 0;    ///< How many admitted collectives are in progress: see `data_op`.
  std::size_t backlog_waiters = 0;  ///< How many operations have a `backlog_place`.
  std::uint64_t loopbacks = 0;      ///< How many streams this rank has opened to itself on it.
  std::unique_ptr<backends::group_handle> backend_group;  ///< Set for a group, given a backend.
  std::unique_ptr<device_group> gpus;                     ///< Set for a group, given a GPU.
  core::list<comm_op, in_comm> unadmitted;  ///< The collectives that wait for admission.
  core::list<comm_op, in_comm> watchers;    ///< The operations that fail when this rank leaves it.
  core::list<comm_op, in_comm> closers;     ///< The `close_op`s that wait for it and its lanes.

  /// Keeps the communicator alive while it is in the `comm_tree`, which is until this rank has left
  /// it and all its lanes.
  std::shared_ptr<comm_state> self;
  core::sweep_list<comm_state, in_tree> lanes;

  // The close and the abort that the `comm_tree`'s sweep passes on to the lanes.
  bool closes_lanes = false;
  error aborted;  ///< Set only when `ctx` is null; until then the mesh propagates an abort.

 private:
  const int depth_ = 0;
  bool holds_id_ = false;             // Guarded by the parent's mutex.
  std::mutex mutex_;                  // Guards `held_ids_` and `store_`.
  std::set<std::uint64_t> held_ids_;  // The numbers of its lanes that are held.
  std::weak_ptr<void> store_;
};

}  // namespace convene::comm
