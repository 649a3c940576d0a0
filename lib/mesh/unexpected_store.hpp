#pragma once

#include "core/pool.hpp"
#include "mesh/id_map.hpp"
#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Owns the frames that have arrived before their receives, charges them to their senders' quotas,
/// and alone writes their fields. Each also waits in a queue of its context, operation or stream.
/// All its functions are for the other parts.
class unexpected_store {
 public:
  using queue = list<unexpected_frame, in_queue>;

  unexpected_store(peer_table& peers, core::pool& memory)
      : peers_(peers), pool_(memory), rts_(peers.size()) {}

  void clear() noexcept {
    while (!all_.empty()) release(all_.front());
  }
  std::size_t held_entries() const noexcept { return rts_.size(); }

  /// Keeps a copy of `frame` at the end of `in`.
  void add(queue& in, const incoming& frame);

  /// Frees a frame whose credit has been returned.
  void release(unexpected_frame& waiting) noexcept;

  // These return the frames' credit, and free them.
  void discard(unexpected_frame& waiting);
  void discard_all(queue& in);
  void discard_collectives(context& ctx, std::uint64_t first, std::uint64_t end);

  /// Discards a message of `ctx.tags`, or returns false if none is left. Requires that no receive
  /// is posted on `ctx`.
  bool discard_next_tagged(context& ctx);

  /// If the peer's RTS `id` is stored here, the receive that matches it will fail with `cause`.
  void fail_rts(int peer, std::uint64_t id, const error& cause) noexcept;

 private:
  peer_table& peers_;
  core::pool& pool_;
  list<unexpected_frame, in_mesh> all_;
  id_map<unexpected_frame> rts_;
  std::uint64_t arrivals_ = 0;
};

}  // namespace convene::mesh
