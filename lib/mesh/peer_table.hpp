#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "core/counter.hpp"
#include "link/ring.hpp"
#include "mesh/context.hpp"
#include "mesh/send_queue.hpp"

namespace convene::mesh {

/// Bounds the bytes of eager messages that are in flight or unmatched, both ways on one link.
class credit_account {
 public:
  explicit credit_account(std::size_t limit) noexcept : limit_(limit), own_(limit) {}

  // These check, spend and refund this rank's credit for a message of `length` bytes.
  bool covers(std::size_t length) const noexcept { return credit_for(length) <= own_; }
  void spend(std::size_t length) noexcept { own_ -= credit_for(length); }
  void refund(std::size_t length) noexcept { own_ += credit_for(length); }

  bool on(frames::credit frame) noexcept {
    if (frame.bytes > limit_ - own_) return false;
    own_ += frame.bytes;
    return true;
  }

  /// Counts a frame from the peer. Returns false if the peer has overdrawn its credit.
  bool charge_peer(const header& head) noexcept { return (peer_spent_ += head.credit()) <= limit_; }

  /// Called when a frame from the peer is no longer kept. Returns the credit to send back, which is
  /// usually 0, since credit goes back in batches.
  std::size_t release(const header& head) noexcept {
    peer_freed_ += head.credit();
    if (peer_freed_ < limit_ / 4) return 0;
    peer_spent_ -= peer_freed_;
    return std::exchange(peer_freed_, 0);
  }

 private:
  std::size_t limit_;
  std::size_t own_;             // The credit that this rank has left.
  std::size_t peer_spent_ = 0;  // What the peer has spent, less what has been returned to it.
  std::size_t peer_freed_ = 0;  // The part of `peer_spent_` that could be returned.
};

/// This rank's end of the link to one peer.
struct peer_state {
  /// Whether a frame can go straight into the ring, bypassing the send queue.
  bool can_write_now(std::size_t length) const noexcept {
    return rings != nullptr && length <= max_payload && !disconnected && out.nothing_urgent() &&
           rings->out.has_room(length);
  }

  link::remote_memory* remote() const noexcept {
    return rings != nullptr ? rings->remote : nullptr;
  }

  std::size_t max_payload = 0;
  link::ring_pair* rings = nullptr;  ///< Null unless the link is shared memory.
  bool disconnected = false;         ///< The link has ended, though the peer may be alive.
  bool writing = false;              ///< The link has been told that there are frames for it.
  bool has_new_bytes = false;        ///< It is listed for `rely_on_written`.
  bool resets_on_close = false;
  credit_account credit{0};
  quota_account quota_used;  ///< The total weight of the `quota_charge`s against this peer.
  send_queue out;
};

/// Pairs of a peer and its `send_queue::controls_queued()` at some moment.
using control_mark = std::vector<std::pair<int, std::uint64_t>>;

/// What a rank has sent and received for operations. Any thread may read it.
struct traffic {
  void count_sent(std::size_t bytes) noexcept {
    messages_sent.add();
    bytes_sent.add(bytes);
  }

  core::counter messages_sent;  ///< Of any size, including checks and inline messages.
  core::counter control_frames_sent;
  core::counter bytes_sent;
  core::counter bytes_received;
};

/// Owns a `peer_state` for every peer, this rank included. The parts send their frames through it.
/// It writes no field of a context, an operation, a request or a stream.
class peer_table {
 public:
  peer_table(int rank, int size, std::size_t credit);
  void clear() noexcept;

  // For the layers above.

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return peers_.size(); }
  peer_state& operator[](int peer) noexcept { return peers_[peer]; }
  const peer_state& operator[](int peer) const noexcept { return peers_[peer]; }

  /// Call for every peer before anything else.
  void set_link(int peer, std::size_t max_payload, link::ring_pair* rings) noexcept {
    peers_[peer].max_payload = max_payload;
    peers_[peer].rings = rings;
  }

  /// The peers whose links must be told that there are frames to write. The caller clears the list.
  std::vector<int>& new_writers() noexcept { return new_writers_; }
  /// The same for the peers whose links must be told to `link::transport::reset_on_close`.
  std::vector<int>& new_resets() noexcept { return new_resets_; }
  bool has_writers() const noexcept { return writers_ > 0; }
  bool has_output() const noexcept;

  /// Returns whether `write_now` or the fast path has used the rings since the previous call.
  bool take_ring_use() noexcept { return std::exchange(used_rings_, false); }

  /// Whether notices may be held back. The caller must release them soon, and before it goes idle.
  bool holds_notices() const noexcept { return holds_notices_; }
  void release_notices();

  /// Marks the control frames queued so far for `ranks`. `has_sent` says if they have all gone.
  control_mark mark_controls(const group& ranks) const;
  bool has_sent(const control_mark& mark) const noexcept;

  traffic totals;

  // For the other parts only.

  /// Whether nothing more can be exchanged with `peer` on `ctx`.
  bool is_absent(const context& ctx, int peer) const noexcept {
    return peers_[peer].disconnected || ctx.of(peer).left;
  }

  /// Writes a short frame straight into the ring if it can, and returns whether it did.
  bool write_now(peer_state& p, const header& head, const std::byte* payload) noexcept;

  /// Call after queuing a request's frame for `peer`.
  void want_write(int peer);

  /// Sends a frame that belongs to no request, with a copy of `payload`.
  void send_control(int peer, header head, std::string_view payload = {});

  /// Sends a control frame to every other member. That includes those that have left, since they
  /// may still hold children of `ctx`.
  void send_to_members(const context& ctx, const header& head, std::string_view payload = {});

  /// Queues an `open` or a `leave` as a *notice*, which does not make the link write. Notices go in
  /// one frame: with the next other frame to `peer`, when that frame is full, or when released.
  void hold_notice(int peer, const header& head);
  void release_notices(int peer) {
    if (holds_notices_ && !peers_[peer].out.empty()) want_write(peer);
  }

  /// Call when this rank may go on without `peer`, and its frames that say so may never arrive.
  /// The peer will then not count this rank as gone, however the link ends.
  void reset_on_close(int peer) {
    if (!std::exchange(peers_[peer].resets_on_close, true)) new_resets_.push_back(peer);
  }

  /// Call when the link to `peer` has written bytes from its queue.
  void note_written(int peer) noexcept {
    if (!std::exchange(peers_[peer].has_new_bytes, true)) with_new_bytes_.push_back(peer);
  }

  /// As `send_queue::rely_on_written`, for all of `ranks`. It visits only links with new bytes.
  void rely_on_written(const group& ranks) noexcept;

  /// Call when a frame from `peer` has been delivered or discarded.
  void return_credit(int peer, const header& head);

  /// As `link::endpoint::outgoing`.
  std::size_t gather(int peer, std::span<link::frame> frames, std::size_t bytes) noexcept;

  /// Records that the rings were used directly, so their link has to wake the peers that sleep.
  void note_ring_use() noexcept { used_rings_ = true; }

  /// Marks the link as ended, and sets its queued frames aside. There may be very many, so a sweep
  /// frees them one at a time with `discard_dropped`.
  void disconnect(int peer) noexcept;
  bool has_dropped() const noexcept { return !dropped_.empty(); }
  void discard_dropped() noexcept { send_queue::discard(dropped_.front()); }

 private:
  int rank_;
  per_peer<peer_state> peers_;
  std::vector<int> new_writers_;
  std::vector<int> new_resets_;
  std::size_t writers_ = 0;          // How many peers are `writing`.
  std::vector<int> with_new_bytes_;  // It has room for every peer.
  bool used_rings_ = false;
  bool holds_notices_ = false;
  list<outgoing, in_queue> dropped_;
};

}  // namespace convene::mesh
