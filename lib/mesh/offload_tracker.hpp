#pragma once

#include <vector>

#include "mesh/context.hpp"

namespace convene::mesh {

/// A request of an offloaded operation. Its RTS matches as usual, but gets no CTS. It is not
/// done until the operation ends, so that `agreement` frames can find it by the RTS's id whatever
/// happens to the context. Its fields record what the other end has announced in those frames.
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

/// The protocol's side of `backends::agreement`: it carries the frames, and fails committed
/// operations. It alone writes `agreement_request`'s own fields, and adds to `context::committed`.
class offload_tracker {
 public:
  explicit offload_tracker(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// These post the requests that stand for a send and a receive of `size` bytes. `op` becomes
  /// runnable when a request is `matched`, and when one gets an `agreement` frame.
  void post_send(operation& op, agreement_request& req, int rank, std::size_t size);
  void post_receive(operation& op, agreement_request& req, int rank, std::size_t size);

  /// Tells the other end of `req` that this rank has reached a step.
  void send(const agreement_request& req, frames::agreement::step reached,
            std::uint64_t timestamp = 0);

  /// Takes an `uncommitted` operation out of its context, whose failures then do not reach it. It
  /// fails only by `operation_tracker::fail`, a peer's failure or loss, or an abort of the root.
  void commit(operation& op);

  /// Ends an offloaded operation as a success.
  void finish(operation& op);

  /// Fails a committed operation whose `done` this rank has sent. The others need nothing more from
  /// this rank, so they are not told.
  void fail_alone(operation& op, const error& cause);

  // For the other parts only.

  /// The ranks furthest behind in `op`'s agreement. The others are waiting for those ranks too.
  static std::vector<int> awaited(const operation& op);

  /// Called when a committed operation on `ctx` has failed. Some ranks may start that operation and
  /// others not, so no rank may start another in the group.
  void abort_group(context& ctx, const error& cause);

  /// Fails the committed operations beneath `root` that `lost_peer` takes part in.
  void fail_committed(context& root, int lost_peer);

  bool on(int peer, frames::agreement frame);

 private:
  protocol& protocol_;
};

}  // namespace convene::mesh
