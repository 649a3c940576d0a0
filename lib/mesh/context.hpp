#pragma once

#include <compare>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <boost/container/deque.hpp>

#include "mesh/context_health.hpp"
#include "mesh/failed_ranges.hpp"
#include "mesh/group.hpp"
#include "mesh/operation.hpp"
#include "mesh/stream.hpp"
#include "mesh/vote_state.hpp"

namespace convene::mesh {

/// What a context is opened for. A split's or a shrink's context starts with its parent's members.
/// It is narrowed once the ranks know who belongs, and is then independent of its parent. An
/// agree's context only carries its votes.
enum class context_kind : std::uint8_t { lane, split, shrink, agree };

constexpr bool carries_votes(context_kind kind) noexcept {
  return kind == context_kind::shrink || kind == context_kind::agree;
}

/// Identifies a child under its parent. Each member's k-th opening of a key is the same context.
struct context_key {
  context_kind kind = context_kind::lane;
  std::uint64_t number = 0;
  bool internal = false;  ///< Keeps the library's own lanes apart from users' lane numbers.

  friend auto operator<=>(const context_key&, const context_key&) = default;
};

/// A queue of pointers in one array. Popped entries are erased in batches, so a pop takes amortised
/// constant time. Unlike a deque, it is cheap to index, and allocates nothing if unused.
template <class T>
class pointer_queue {
 public:
  std::span<T*> all() noexcept { return std::span(entries_).subspan(first_); }
  std::span<T* const> all() const noexcept { return std::span(entries_).subspan(first_); }
  void push(T* entry) { entries_.push_back(entry); }
  void pop_oldest() noexcept {
    if (2 * ++first_ < entries_.size()) return;
    entries_.erase(entries_.begin(), entries_.end() - std::ssize(all()));
    first_ = 0;
    if (entries_.empty() && entries_.capacity() > kept_capacity) entries_ = std::vector<T*>();
  }
  void pop_newest() noexcept { entries_.pop_back(); }

 private:
  static constexpr std::size_t kept_capacity = 256;

  std::vector<T*> entries_;
  std::size_t first_ = 0;
};

/// A context's collectives that have begun here and not ended, by sequence number.
class collective_window {
 public:
  std::uint64_t started() const noexcept { return started_; }
  std::uint64_t first_live() const noexcept { return started_ - live().size(); }

  /// The collectives from number `first_live()` on, with null for those that have ended.
  std::span<operation* const> live() const noexcept { return live_.all(); }

  operation* find(std::uint64_t sequence) const noexcept {
    const std::uint64_t index = sequence - first_live();
    return index < live().size() ? live()[index] : nullptr;
  }

  /// Returns the next sequence number. `op` is null for a collective that ran on the fast path.
  std::uint64_t add(operation* op) {
    if (op != nullptr || !live().empty()) live_.push(op);
    return started_++;
  }

  void erase(std::uint64_t sequence) noexcept {
    live_.all()[sequence - first_live()] = nullptr;
    while (!live().empty() && live().front() == nullptr) live_.pop_oldest();
  }

 private:
  std::uint64_t started_ = 0;
  pointer_queue<operation> live_;
};

/// A context's children that have the same key and that some member has yet to open, oldest first.
using openings = pointer_queue<context>;

/// A space in which a group's operations are ordered and matched, like an MPI communicator's
/// context. It exists here from the first member's `open` until this rank has left it, all members
/// have opened it, and no child needs it. `context_table` owns it; the layers above only read it.
struct context : hook<in_mesh>, hook<in_owner>, hook<in_queue>, hook<in_sweep> {
  static constexpr std::uint64_t no_id = endless;

  /// How deep lanes may nest.
  static constexpr int max_depth = 32;

  /// What this rank has done with the context. `context_table` only ever moves it forwards.
  enum class life_stage : std::uint8_t {
    unopened,  ///< Only other members have opened it. Their frames are kept.
    forming,   ///< Opened for a split, a shrink or an agree, and not narrowed.
    active,    ///< This rank knows its members, and may start operations on it.
    left,
  };

  /// What this rank knows of one peer's part in the context.
  struct member {
    std::uint64_t id = no_id;   ///< The `context_id` in the peer's frames.
    std::uint64_t started = 0;  ///< The peer has started at least this many collectives.
    bool opened = false;
    bool listed = false;   ///< `id` is registered for `context_table::find`.
    bool left = false;     ///< The peer has left the context, or will never open it.
    bool awaited = false;  ///< This rank has opened the context, and waits for the peer's `open`.
  };

  /// The collectives in [`next`, `end`), which a sweep has yet to fail.
  struct failing_range {
    std::uint64_t next;
    std::uint64_t end;
    std::uint64_t unsent;  ///< No `failed` frame has been sent yet for [`unsent`, `next`).
    error cause;
    bool notify;  ///< Whether to send `failed` frames.
  };

  explicit context(int mesh_size) : members(mesh_size) {}

  member& of(int peer) noexcept { return members[peer]; }
  const member& of(int peer) const noexcept { return members[peer]; }

  /// An id that no other context of the mesh has. Requires that `peer`'s `open` has come.
  std::uint64_t unique_id_from(int peer) const noexcept {
    return of(peer).id * max_peers + static_cast<std::uint64_t>(peer);
  }

  bool opened() const noexcept { return stage != life_stage::unopened; }
  bool forming() const noexcept { return stage == life_stage::forming; }
  bool active() const noexcept { return stage == life_stage::active; }
  bool left() const noexcept { return stage == life_stage::left; }

  /// Whether this rank may still use messages and streams on the context.
  bool takes_messages() const noexcept { return !left() && !health.broken(); }

  /// Whether the members still match their openings of children of `kind`.
  bool admits(context_kind kind) const noexcept {
    return !health.is_orphaned() && (!health.aborted() || kind != context_kind::lane);
  }

  /// The context of the group: this one, or for a lane the nearest ancestor that is not a lane.
  /// A lane that was opened as an orphan has no parent, and is its own root.
  context& root() noexcept {
    context* ctx = this;
    while (ctx->key.kind == context_kind::lane && ctx->parent != nullptr) ctx = ctx->parent;
    return *ctx;
  }

  /// Whether watches complete: the context has failed, or a member waits for this rank to shrink.
  bool ends_watches() const noexcept {
    return health.failure() || (votes && votes->others > votes->own);
  }

  bool is_evicted(int peer) const noexcept { return votes && votes->evicted.contains(peer); }

  /// What a watch that has ended reports.
  const error& why_watches_end() const noexcept {
    return health.failure() || !votes ? health.failure() : votes->others_cause;
  }

  /// A member's loss, seen here or reported by a peer; empty if there is none. This rank's user may
  /// be reacting to it before the other members know of it.
  const error& known_loss() noexcept {
    return health.lost() ? health.lost() : root().reported_loss;
  }

  vote_calls& ensure_votes() {
    if (!votes) votes = std::make_unique<vote_calls>();
    return *votes;
  }

  /// The error for a context that no longer `takes_messages`.
  error why_unusable() const {
    return health.broken()
               ? health.broken()
               : error(errc::closed, "the communicator has been closed", {ranks->rank()});
  }

  static std::uint64_t tag_key(int peer, std::uint64_t tag) noexcept {
    return static_cast<std::uint64_t>(peer) << 32U | static_cast<std::uint32_t>(tag);
  }

  /// Erases the entry of `tags` for `peer` and `tag` if both its queues are empty.
  void erase_if_empty(int peer, std::uint64_t tag) noexcept {
    const auto queues = tags.find(tag_key(peer, tag));
    if (queues != tags.end() && queues->second.posted.empty() && queues->second.unexpected.empty())
      tags.erase(queues);
  }

  // Written by `context_table`. But `failure_notifier` and `loss_tracker` also worsen `health`, and
  // any part that gets a frame may raise `member::started`.
  life_stage stage = life_stage::unopened;
  context_health health;
  std::shared_ptr<const group> ranks;  ///< Null while the context is unopened.
  per_peer<member> members;
  std::uint64_t id = no_id;  ///< The `context_id` in our frames. An orphan may have none.

  // Written by `operation_tracker`. `fast_path` also takes numbers from `collectives`, and
  // `offload_tracker` adds to `committed`.
  collective_window collectives;
  sweep_list<operation, in_owner> point_to_point;
  list<operation, in_owner> watchers;
  list<operation, in_owner> committed;  ///< Only in a root, for itself and its lanes.

  // Filled by `matcher`. `unexpected_store` discards what will never match.
  /// The frames of collectives that have not begun here, by sequence number.
  std::map<std::uint64_t, list<unexpected_frame, in_queue>> unexpected;
  std::unordered_map<std::uint64_t, match_queues> tags;  ///< By `tag_key`; none is empty.

  // Written by `failure_notifier`. Other parts only remove ranges from `prefailed`.
  failed_ranges prefailed;
  error reported_loss;  ///< Only in a root: the first loss of a member that a peer has reported.
  bool children_notify = false;  ///< Each aborted lane must send its own `broken` frame.

  // Written only by `stream_mux`.
  sweep_list<stream, in_owner> streams;
  /// None is empty.
  std::map<std::pair<stream_topic, int>, accept_queue, by_topic_and_peer> accept_queues;

  // The progress of sweeps, besides that in the `sweep_list`s.
  boost::container::deque<failing_range> failing;  ///< `failure_notifier` adds, `sweeper` removes.
  std::optional<std::pair<stream_topic, int>> next_queue;  ///< The next accept queue to check.
  std::size_t losses_applied = 0;  ///< How far it has caught up with `loss_tracker::count`.

  // Written by `survivor_vote`, but for `votes->evicted`, which is `evictor`'s. `context_table`
  // resets the pointers when this rank leaves.
  std::unique_ptr<vote_calls> votes;   ///< Null until a `shrink`, an `agree` or an eviction.
  std::unique_ptr<vote_state> voting;  ///< Only in a context that `carries_votes`, while forming.
  std::shared_ptr<shrink_chain> chain;
  std::optional<std::uint64_t> agreed_id;  ///< The `unique_id_from` that a shrink agreed on.

  // Its place in the tree. Written by `context_table`; `failure_notifier` may also raise `charge`.
  context* parent = nullptr;
  context_key key;
  int depth = 0;           ///< How deep a lane is nested. 0 for a group.
  bool unmatched = false;  ///< The context is in its parent's `pending`.
  int awaited = 0;         ///< How many members are `awaited`.
  quota_charge charge;     ///< Held while the context is kept only for another rank's sake.
  sweep_list<context, in_owner> children;
  std::map<context_key, openings> pending;  ///< None is empty.
};

}  // namespace convene::mesh
