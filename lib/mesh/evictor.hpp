#pragma once

#include "mesh/context.hpp"

namespace convene::mesh {

/// Evicts members, and sends and handles the `evicted` frame. An eviction aborts its context. To
/// the votes on that context it is a failed link between the evicted rank and each other member, so
/// none waits for that rank, and it still counts against the quorum. This class alone writes
/// `vote_calls::evicted`.
class evictor {
 public:
  explicit evictor(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// Evicts `rank` from the active context `ctx`, on every rank.
  void evict(context& ctx, int rank);

  // For the other parts only.

  /// Called when the members of `ctx` become known. Applies the evictions that came before.
  void apply_all(context& ctx);

  /// Evicts from `formed`, the result of a shrink of `parent`, each rank that was evicted from
  /// `parent` too late for the vote.
  void carry_over(const context& parent, context& formed);

  bool on(context& ctx, int peer, frames::evicted frame);

 private:
  void record(context& ctx, int peer, int by);
  void apply(context& ctx, int peer, int by);

  protocol& protocol_;
};

}  // namespace convene::mesh
