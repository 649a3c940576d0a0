#pragma once

#include <vector>

#include "mesh/context.hpp"
#include "mesh/id_map.hpp"

namespace convene::mesh {

/// Owns the tree of contexts: it opens them, matches the members' openings, and frees them. It
/// alone writes their `stage`, `ranks`, `id`, `members` but for `started`, and tree links.
///
/// Each rank picks its own id for a context, and sends it in an `open` before using it. A peer's
/// frames arrive in order, so its k-th `open` of a key matches our k-th. That needs no counter that
/// outlives the contexts.
class context_table {
 public:
  context_table(protocol& owner, int peers, int prompt_lane_size)
      : protocol_(owner), by_id_(peers), prompt_lane_size_(prompt_lane_size) {}
  void clear() noexcept;
  std::size_t held_entries() const noexcept;

  // For the layers above.

  /// Opens a child context. For a lane, `parent` must be less than `context::max_depth` deep.
  context& open(context& parent, context_key key);

  /// Gives a forming context its members, in rank order. Every member passes the same `peers`.
  void narrow(context& ctx, std::vector<int> peers);

  /// Tells the members that this rank starts nothing more on `ctx`. Requires that its operations
  /// have ended. The caller must not use `ctx` again.
  void leave(context& ctx);

  // For the other parts only.

  context& open_world();

  /// Opens a context that is aborted from the start, and that no other member is told of.
  context& open_orphan(const context& parent, context_key key, const error& cause);

  /// Returns the context that `peer` calls `id`, or null if it is unknown or no longer of interest.
  context* find(int peer, std::uint64_t id) noexcept { return by_id_.find(peer, id); }
  bool has_opened(int peer, std::uint64_t id) noexcept { return id <= by_id_.last_id(peer); }
  bool shares_any_with(int peer) noexcept { return by_id_.has_any(peer); }
  sweep_list<context, in_mesh>& all() noexcept { return all_; }

  /// Applies the parent's state to `child`. This may destroy a child that this rank has not opened.
  void inherit(context& child);

  /// Records that `peer` has opened `ctx`, or never will.
  void stop_awaiting(context& ctx, int peer) noexcept;

  /// A context that this rank has opened is freed only by `collect`, once it is marked and unused.
  /// Call `collect` last, when no caller still holds a reference to a context.
  void mark_for_collection(context& ctx) noexcept {
    if (!is_linked<in_queue>(ctx)) collectable_.push_back(ctx);
  }
  void collect();

  bool on(int peer, frames::open frame);
  bool on(context& ctx, int peer, frames::leave frame);

 private:
  context& make(context* parent, context_key key);
  context& next_opening(context& parent, context_key key, int peer);
  void announce(const context& ctx, const header& head);
  void learn_id(context& ctx, int peer, std::uint64_t id);
  void forget_id(context& ctx, int peer) noexcept;
  void exclude(context& ctx, int peer);
  void activate(context& ctx);
  void apply_leave(context& ctx, int peer);
  void inherit_departures(context& child);
  void orphan(context& child);
  void drop_unopened(context& parent, context_key key);
  void retire_matched(context& parent, context_key key);
  void destroy(context& ctx);

  protocol& protocol_;
  sweep_list<context, in_mesh> all_;  // A sweep of this list applies the losses to each context.
  list<context, in_queue> collectable_;
  id_map<context> by_id_;
  const int prompt_lane_size_;
};

}  // namespace convene::mesh
