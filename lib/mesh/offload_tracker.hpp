#pragma once

#include <vector>

#include "mesh/context.hpp"

namespace convene::mesh {

/// A request of an operation whose data goes through a backend. Its RTS matches as usual, but gets
/// no CTS. It stays until the operation ends, so that `frames::agreement` can find it by the RTS's
/// id, whatever becomes of the context. It records what the other end has said in those frames.
struct agreement_request : request {
  bool peer_ready = false;
  bool peer_done = false;
  std::uint64_t timestamp = 0;  ///< The peer's proposal, or 0.
};

/// Requires that the request's operation is offloaded.
inline const agreement_request& as_agreement(const request& req) noexcept {
  return static_cast<const agreement_request&>(req);
}

/// Whether a send or receive is offloaded, and its other end has proposed a timestamp.
inline bool peer_has_proposed(const operation& op) noexcept {
  return op.is_offloaded() && !op.requests.empty() &&
         as_agreement(op.requests.front()).timestamp != 0;
}

/// The protocol's share in `backends::agreement`: its frames, and how a committed operation fails.
class offload_tracker {
 public:
  explicit offload_tracker(protocol& owner) noexcept : protocol_(owner) {}

  /// These stand for a send and a receive of `size` bytes. `op` becomes runnable when a request is
  /// `matched`, and when it gets a frame.
  void post_send(operation& op, agreement_request& req, int rank, std::size_t size);
  void post_receive(operation& op, agreement_request& req, int rank, std::size_t size);

  /// Tells the other end of `req` that this rank has reached a step.
  void send(const agreement_request& req, frames::agreement::step reached,
            std::uint64_t timestamp = 0);

  /// Shields an `uncommitted` operation from its context's failures. It then fails only by `fail`,
  /// when one of its peers reports a failure or is lost, or by an `abort` of the context's root.
  void commit(operation& op);

  /// Ends an offloaded operation as a success.
  void finish(operation& op);

  // The rest is for the other parts.

  /// The ranks that are furthest behind, since the others are waiting for them too.
  static std::vector<int> awaited(const operation& op);

  /// For a committed operation on `ctx` that has failed. Some ranks may start it and others not, so
  /// none may start another in its group.
  void abort_group(context& ctx, const error& cause);

  /// Fails the committed operations beneath `root` that `lost_peer` takes part in.
  void fail_committed(context& root, int lost_peer);

  bool on(int peer, frames::agreement frame);

 private:
  protocol& protocol_;
};

}  // namespace convene::mesh
