#pragma once

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Matches incoming messages with posted receives, first in, first out for each peer. It compares
/// the two ends' signatures and sizes, and hands each pair that agrees to the `receiver`. It alone
/// adds to any `match_queues` and to `context::unexpected`, and sets `request::sink`.
class matcher {
 public:
  matcher(protocol& owner, int peers) : protocol_(owner), last_rts_ids_(peers) {}

  // For the layers above.

  /// Posts a receive, which must have the size of its send. Does nothing if `op` has failed.
  /// A user's receive may be from `any_rank`, and then gets its peer when it matches.
  void receive_into(operation& op, request& req, int rank, const buffer_cursor& data,
                    consumer* sink = nullptr);
  void receive(operation& op, request& req, int rank, std::span<std::byte> data,
               consumer* sink = nullptr) {
    receive_into(op, req, rank, {data.data(), data.size()}, sink);
  }

  // For the other parts only.

  /// Gives `op`, a collective that has just begun, the frames in `ctx.unexpected`'s first entry.
  void adopt_unexpected(operation& op, context& ctx);

  /// Returns the receive into which the link may read this eager frame's payload directly, or null.
  request* find_posted(int peer, const envelope& to) noexcept;

  /// Handles every frame that holds an `envelope`. `cause` is a tombstone's.
  bool on(int peer, const header& head, const std::byte* payload, const error& cause);

 private:
  void post_for_any(operation& op, request& req, const buffer_cursor& data);
  static void promote_any(context& ctx, match_queues& queues, int peer, std::uint64_t tag) noexcept;
  void route(context& ctx, const incoming& frame);
  bool check_signature(operation& op, int peer, const header& head);
  void match_or_queue(match_queues& queues, const incoming& frame);
  void match(request& req, const incoming& frame);
  void fail_mismatch(request& req, const incoming& frame);

  protocol& protocol_;
  per_peer<std::uint64_t> last_rts_ids_;
  std::uint64_t last_posted_ = 0;
};

}  // namespace convene::mesh
