#pragma once

#include "mesh/id_map.hpp"
#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Owns the streams, and opens, accepts and closes them. A stream that the caller has opened or
/// accepted stays valid until `close`, even past the end of its context. This class alone writes
/// `context::streams` and `accept_queues`, and a stream's addresses, `ended` and flags.
class stream_mux {
 public:
  stream_mux(protocol& owner, int peers) : protocol_(owner), by_key_(peers), last_opened_(peers) {}
  void clear() noexcept;
  std::size_t held_entries() const noexcept { return all_.size() + by_key_.size(); }

  // For the layers above.

  /// Opens a stream to `rank`; the stream may have ended already.
  stream& open(context& ctx, int rank, const stream_topic& topic);

  /// A substream also ends when `parent` does. `accept_substream` returns the oldest that the peer
  /// has opened, or null. Both require that `parent` still has its context.
  stream& open_substream(stream& parent);
  stream* accept_substream(stream& parent);

  /// Accepts the oldest stream on `topic` from `rank` or `any_peer`, now or when one comes.
  /// Acceptors are served in order. Call `cancel_accept` before destroying `acceptor`.
  void accept(stream_acceptor& acceptor, context& ctx, int rank, const stream_topic& topic);
  static void cancel_accept(stream_acceptor& acceptor, context& ctx) noexcept;

  /// Closes this end, and invalidates `s`. If `cause` is empty, the peer's end becomes `finished`.
  void close(stream& s, const error& cause);

  // For the other parts only.

  /// Returns the stream that has the address `key` in the peer's frames, or null.
  stream* find(int peer, std::uint64_t key) noexcept { return by_key_.find(peer, key); }

  /// Ends the stream if its context has broken or been left, or its peer is absent.
  void check(stream& s);

  /// One step of a sweep: fails an acceptor for which no stream can come, or advances `next_queue`.
  void fail_next_acceptor(context& ctx);

  /// Takes a stream out of its context, and destroys it unless it is claimed.
  void forget(stream& s);

  bool on(int peer, frames::stream_open frame, std::string_view name);
  bool on(int peer, frames::stream_close frame, const error& cause);

 private:
  stream& make(context& ctx, int peer, const stream_topic& topic);
  void learn_key(stream& s, std::uint64_t key);
  void claim(stream& s);
  error why_unacceptable(const stream_acceptor& acceptor, const context& ctx) const;
  void wake_users(stream& s) noexcept;
  void end(stream& s, const error& cause);
  void detach(stream& s, const error& cause);
  void destroy(stream& s);

  protocol& protocol_;
  list<stream, in_mesh> all_;
  id_map<stream> by_key_;  // Its `last_id` counts the streams that the peer has opened.
  per_peer<std::uint64_t> last_opened_;  // Counts the streams that this rank has opened.
  std::uint64_t last_acceptor_ = 0;
};

}  // namespace convene::mesh
