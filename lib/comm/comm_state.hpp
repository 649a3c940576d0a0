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
class backend_setup;
struct in_comm;
struct in_tree;

/// The error of an operation that was in progress when `rank`'s executor was destroyed.
error has_left(int rank);

/// One communicator on this rank: a lane, or a *group* (the world, a split or a shrink).
class comm_state : public mesh::hook<in_tree>, public mesh::hook<mesh::in_sweep> {
 public:
  comm_state(std::shared_ptr<const mesh::group> members, cpu::group_facts known,
             std::uint64_t identity) noexcept;

  /// Lane `which` of `of`. Throws `exception` if that is held already, or nested too deep.
  comm_state(std::shared_ptr<comm_state> of, std::uint64_t which);

  /// A private lane of `of`, for the collectives of one composed operation.
  explicit comm_state(std::shared_ptr<comm_state> of) noexcept;
  ~comm_state();

  /// From any thread: what the communicator's object stores share, which is always the same `T`.
  template <class T>
  std::shared_ptr<T> share_store() {
    const std::lock_guard lock(mutex_);
    auto found = std::static_pointer_cast<T>(store_.lock());
    if (!found) store_ = found = std::make_shared<T>();
    return found;
  }

  /// From any thread: frees this lane's number, so that the parent's `lane` accepts it again.
  void release_id() noexcept;

  /// How many lanes deep it is, and may be.
  static constexpr int max_depth = mesh::context::max_depth;
  int depth() const noexcept { return depth_; }

  /// This communicator if it is a group, and otherwise the group that it is a lane of.
  const comm_state& root() const noexcept { return parent ? parent->root() : *this; }

  error has_been_closed() const {
    return error(errc::closed, "the communicator has been closed", {ranks->rank()});
  }

  /// Under the engine's lock, before this rank has left it: whether every operation on it fails.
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
  const std::uint64_t number = 0;            ///< What a lane was opened with.
  const std::uint64_t id;
  std::atomic<bool> gpus_ready{false};  ///< Its `setup` has succeeded.

  // The rest of what is public is guarded by the engine's lock.

  mesh::context* ctx = nullptr;  ///< Null once this rank has left the communicator.
  /// It takes no operations, and leaves when it has none. Also true until it joins the `comm_tree`.
  bool closing = true;
  std::size_t operations = 0;   ///< In progress, and not in the background. See `comm_tree`.
  std::size_t admitted = 0;     ///< The collectives that may run. See `data_op`.
  std::uint64_t loopbacks = 0;  ///< How many streams this rank has opened to itself on it.
  std::unique_ptr<backends::group_handle> backend_group;  ///< A group's, if there is a backend.
  std::shared_ptr<backend_setup> setup;                   ///< A group's, if there is a GPU.
  core::list<comm_op, in_comm> unadmitted;  ///< The collectives that wait for their turn.
  core::list<comm_op, in_comm> watchers;    ///< The operations that fail when this rank leaves it.
  core::list<comm_op, in_comm> closers;     ///< Those that advance once it and its lanes are left.

  /// Keeps the communicator alive while it is in the `comm_tree`, which is until this rank has left
  /// it and all its lanes.
  std::shared_ptr<comm_state> self;
  core::sweep_list<comm_state, in_tree> lanes;

  // What a sweep of its lanes passes on to them.
  bool closes_lanes = false;
  error aborted;  ///< Set only when `ctx` is null; until then the mesh propagates an abort.

 private:
  const int depth_ = 0;
  bool holds_id_ = false;  // Guarded by the parent's mutex.
  std::mutex mutex_;
  std::set<std::uint64_t> held_ids_;
  std::weak_ptr<void> store_;
};

}  // namespace convene::comm
