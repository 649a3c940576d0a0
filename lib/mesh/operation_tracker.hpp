#pragma once

#include <vector>

#include "mesh/context.hpp"

namespace convene::mesh {

/// Begins and ends operations, and queues the runnable ones for their owner to advance. It alone
/// writes `operation::sequence` and `peer`, and `context::point_to_point` and `watchers`. A `rank`
/// is a number in the context's group, and a `peer` a number in the mesh.
class operation_tracker {
 public:
  explicit operation_tracker(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// Gives the collective the context's next sequence number. `op` may fail at once; if `rejected`
  /// is set, it fails with that error on every rank.
  void begin_collective(operation& op, context& ctx, const signature& sig,
                        const error& rejected = {});

  /// Begins one send or receive with `rank`. `op` may fail at once.
  void begin_point_to_point(operation& op, context& ctx, const signature& sig, int rank,
                            std::uint32_t tag);

  /// Begins one send or receive on a stream that has not ended. End `op` before closing `s`.
  void begin_on_stream(operation& op, stream& s, const signature& sig);

  /// Begins a watch, which ends with no failure once `ctx.ends_watches()`.
  void begin_watch(operation& op, context& ctx);

  /// Ends a collective whose requests are all done. A send or receive ends by itself.
  void finish(operation& op);

  /// Fails `op` with `cause` on every rank, and cancels its requests, so their buffers are free on
  /// return. A send that has gone too far to be withheld succeeds instead.
  void fail(operation& op, const error& cause);

  /// The ranks that `op` waits for. If some are not known to have started it, only those.
  std::vector<int> awaited(const operation& op) const;

  /// An operation becomes runnable when one of its requests is done, and when it fails.
  bool has_runnable() const noexcept { return !runnable_.empty(); }
  operation& take_runnable() noexcept {
    operation& op = runnable_.front();
    runnable_.pop_front();
    return op;
  }
  void make_runnable(operation& op) noexcept {
    if (!is_linked<in_queue>(op)) runnable_.push_back(op);
  }

  // For the other parts only.

  /// These end one request. With `notify`, `cancel` may send `cause` to the peer.
  void complete(request& req);
  void cancel(request& req, const error& cause, bool notify);

  /// Fails `op`, which has not ended. Set `notify` if the other ranks would not otherwise find out.
  void fail_now(operation& op, const error& cause, bool notify);

  /// Called when `op` needs an absent peer. Fails it, unless it is a collective and the peer left.
  void fail_for_absent(operation& op, int peer);

  /// Fails a receive from `any_peer` if no other member is left to send.
  void fail_if_all_absent(operation& op);

  /// Fails the operation of `req`, because the other end has reported a failure.
  void fail_with_peer(request& req, const error& cause);

 private:
  protocol& protocol_;
  list<operation, in_queue> runnable_;
};

}  // namespace convene::mesh
