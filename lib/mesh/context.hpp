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
#include "mesh/shrink.hpp"
#include "mesh/stream.hpp"

namespace convene::mesh {

/// What a context is opened for. One for a split or a shrink starts with its parent's members, is
/// narrowed once the ranks know who belongs, and is independent of its parent from then on.
enum class context_kind : std::uint8_t { lane, split, shrink };

/// Tells apart the children of one parent. The members' k-th openings of one key match.
struct context_key {
  context_kind kind = context_kind::lane;
  std::uint64_t number = 0;
  bool internal = false;  ///< The library's own, which no user's lane id can name.

  friend auto operator<=>(const context_key&, const context_key&) = default;
};

/// A context's collectives that have begun here and not ended, by sequence number.
class collective_window {
 public:
  std::uint64_t started() const noexcept { return started_; }
  std::uint64_t first_live() const noexcept { return started_ - live_.size(); }

  /// From `first_live` on, with null for those that have ended.
  const auto& live() const noexcept { return live_; }

  operation* find(std::uint64_t sequence) const noexcept {
    return sequence < started_ && sequence >= first_live() ? live_[sequence - first_live()]
                                                           : nullptr;
  }

  /// Gives out the next number. A collective that ran on the fast path has no `operation`.
  std::uint64_t add(operation* op) {
    if (op != nullptr || !live_.empty()) live_.push_back(op);
    return started_++;
  }

  void erase(std::uint64_t sequence) noexcept {
    live_[sequence - first_live()] = nullptr;
    while (!live_.empty() && live_.front() == nullptr) live_.pop_front();
  }

 private:
  std::uint64_t started_ = 0;
  boost::container::deque<operation*> live_;  // Unlike the standard one, it is free while empty.
};

/// A context's children with one key that some member has yet to open, oldest first.
class openings {
 public:
  std::span<context* const> all() const noexcept { return std::span(contexts_).subspan(first_); }
  void push(context& ctx) { contexts_.push_back(&ctx); }
  void pop_oldest() noexcept {
    if (2 * ++first_ < contexts_.size()) return;
    contexts_.erase(contexts_.begin(), contexts_.end() - std::ssize(all()));
    first_ = 0;
  }
  void pop_newest() noexcept { contexts_.pop_back(); }

 private:
  std::vector<context*> contexts_;
  std::size_t first_ = 0;
};

/// A space in which a group's operations are ordered and matched, like an MPI communicator's
/// context. It exists here from when the first member opens it until this rank has left it, all
/// members have opened it, and no child needs it. Its state is its `stage` and its `health`.
struct context : hook<in_mesh>, hook<in_owner>, hook<in_queue>, hook<in_sweep> {
  static constexpr std::uint64_t no_id = endless;

  /// How deep lanes may nest.
  static constexpr int max_depth = 32;

  /// What this rank has done with it. `context_table` moves it on, and never back.
  enum class life_stage : std::uint8_t {
    unopened,  ///< Only other members have opened it. It keeps what they send.
    forming,   ///< A split's or a shrink's, which has yet to be narrowed.
    active,    ///< This rank knows its members, and may start operations on it.
    left,
  };

  struct member {
    std::uint64_t id = no_id;   ///< The `context_id` in its frames.
    std::uint64_t started = 0;  ///< It has started at least this many collectives.
    bool opened = false;
    bool listed = false;   ///< `context_table::find` knows that id.
    bool left = false;     ///< It has left the context, or will never open it.
    bool awaited = false;  ///< This rank has opened the context, and it has not.
  };

  /// Collectives that a sweep has yet to fail.
  struct failing_range {
    std::uint64_t next;
    std::uint64_t end;
    std::uint64_t unsent;  ///< No `failed` frame covers those from here to `next` yet.
    error cause;
    bool notify;
  };

  explicit context(int mesh_size) : members(static_cast<std::size_t>(mesh_size)) {}

  member& of(int peer) noexcept { return members[static_cast<std::size_t>(peer)]; }
  const member& of(int peer) const noexcept { return members[static_cast<std::size_t>(peer)]; }

  /// An id that no other context of the mesh has. Requires that `peer`'s `open` has come.
  std::uint64_t unique_id_from(int peer) const noexcept {
    return of(peer).id * max_peers + static_cast<std::uint64_t>(peer);
  }

  bool opened() const noexcept { return stage != life_stage::unopened; }
  bool forming() const noexcept { return stage == life_stage::forming; }
  bool active() const noexcept { return stage == life_stage::active; }
  bool left() const noexcept { return stage == life_stage::left; }

  /// Whether messages and streams on it may yet be used here.
  bool takes_messages() const noexcept { return !left() && !health.broken(); }

  /// Whether the members still match their openings of children of that kind.
  bool admits(context_kind kind) const noexcept {
    return !health.is_orphaned() && (!health.aborted() || kind != context_kind::lane);
  }

  /// The context of its group: the nearest, from itself up, that is not a lane of another.
  context& root() noexcept {
    context* ctx = this;
    while (ctx->key.kind == context_kind::lane && ctx->parent != nullptr) ctx = ctx->parent;
    return *ctx;
  }

  /// Whether a watch ends: the context has failed, or another member waits for this rank to shrink.
  bool ends_watches() const noexcept {
    return health.failure() || (shrinks && shrinks->others > shrinks->own);
  }

  /// What a watch that has ended reports.
  const error& why_watches_end() const noexcept {
    return health.failure() || !shrinks ? health.failure() : shrinks->others_cause;
  }

  /// A loss that this rank's user may be reacting to, and that other members may not know of yet.
  const error& known_loss() noexcept {
    return health.lost() ? health.lost() : root().reported_loss;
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

  /// Erases the match queues of that peer and tag if they are empty.
  void erase_if_empty(int peer, std::uint64_t tag) noexcept {
    const auto queues = tags.find(tag_key(peer, tag));
    if (queues != tags.end() && queues->second.posted.empty() && queues->second.unexpected.empty())
      tags.erase(queues);
  }

  life_stage stage = life_stage::unopened;
  context_health health;
  std::shared_ptr<const group> ranks;  ///< Null while it is unopened.
  std::vector<member> members;         ///< By peer.
  std::uint64_t id = no_id;            ///< The `context_id` in our frames. An orphan may have none.

  // For `operation_tracker`.
  collective_window collectives;
  sweep_list<operation, in_owner> point_to_point;
  list<operation, in_owner> watchers;
  list<operation, in_owner> committed;  ///< In a root: its own and its lanes'.

  // For `matcher`.
  /// The frames of collectives that have not begun here, by sequence number.
  std::map<std::uint64_t, list<unexpected_frame, in_queue>> unexpected;
  std::unordered_map<std::uint64_t, match_queues> tags;  ///< By `tag_key`; none is empty.

  // For `failure_notifier`.
  failed_ranges prefailed;
  error reported_loss;  ///< In a root: the first loss of a member that another has reported.
  bool children_notify = false;  ///< Each of its lanes must send its own `broken` frame.

  // For `stream_mux`.
  sweep_list<stream, in_owner> streams;
  std::map<std::pair<stream_topic, int>, accept_queue> accept_queues;  ///< None is empty.

  // For `sweeper`: what it has yet to visit, besides the `sweep_list`s.
  boost::container::deque<failing_range> failing;
  std::optional<std::pair<stream_topic, int>> next_queue;
  std::size_t losses_applied = 0;  ///< Of `loss_tracker::count`.

  // For `survivor_vote`.
  std::unique_ptr<shrink_calls> shrinks;  ///< Once any member has called `shrink` on it.
  std::unique_ptr<shrink_state> shrink;   ///< A shrink's, while it is forming.
  std::shared_ptr<shrink_chain> chain;
  std::optional<std::uint64_t> agreed_id;  ///< A shrink's; see `unique_id_from`.

  // For `context_table`: its place in the tree.
  context* parent = nullptr;
  context_key key;
  int depth = 0;
  bool unmatched = false;  ///< It is among its parent's `pending`.
  int awaited = 0;         ///< How many members are `awaited`.
  quota_charge charge;     ///< Held while it is kept only for another rank's sake.
  sweep_list<context, in_owner> children;
  std::map<context_key, openings> pending;  ///< None is empty.
};

}  // namespace convene::mesh
