#pragma once

#include <vector>

#include "mesh/context.hpp"

namespace convene::mesh {

/// Begins and ends operations, and lists those that their owner should advance. Operations name the
/// ranks of their context's group, where links name peers.
class operation_tracker {
 public:
  explicit operation_tracker(protocol& owner) noexcept : protocol_(owner) {}

  /// Gives the collective the context's next sequence number. It may fail at once; if `rejected` is
  /// set, it fails with that error on every rank.
  void begin_collective(operation& op, context& ctx, const signature& sig,
                        const error& rejected = {});

  /// Begins one send or receive with `rank`. It may fail at once.
  void begin_point_to_point(operation& op, context& ctx, const signature& sig, int rank,
                            std::uint32_t tag);

  /// Begins one send or receive on a stream that has not ended. End `op` before closing `s`.
  void begin_on_stream(operation& op, stream& s, const signature& sig);

  /// Ends `op`, without failing it, once `ctx.ends_watches()`.
  void begin_watch(operation& op, context& ctx);

  /// Ends a collective whose requests are all done. A send or receive ends by itself.
  void finish(operation& op);

  /// Fails `op` with `cause`, on every rank. A send that it is too late to cancel succeeds instead.
  /// A failed operation's requests have been cancelled, so their buffers are free.
  void fail(operation& op, const error& cause);

  /// The ranks that `op` is waiting for: those not known to have started it, if there are any.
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

  // The rest is for the other parts.

  void complete(request& req);
  void cancel(request& req, const error& cause, bool notify);

  /// Set `notify` if the other ranks would not otherwise learn of the failure.
  void fail_now(operation& op, const error& cause, bool notify);

  /// For an operation that needs a peer that is absent.
  void fail_for_absent(operation& op, int peer);

  /// The other end of `req` has failed.
  void fail_with_peer(request& req, const error& cause);

 private:
  protocol& protocol_;
  list<operation, in_queue> runnable_;
};

}  // namespace convene::mesh
