#pragma once

#include "mesh/id_map.hpp"
#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Sends operations' messages. A small one goes eagerly, if there is credit. Any other begins with
/// an RTS. The receiver answers that with a CTS, for `data` frames, or reads the message in this
/// process's memory and then answers with an ATS. This class and the `send_queue` alone write a
/// send's `head`, `payload` and `rts_id`, and `operation::wrote_to_kernel`.
class sender {
 public:
  sender(protocol& owner, int peers) : protocol_(owner), in_flight_(peers) {}
  void clear() noexcept { in_flight_.clear(); }
  std::size_t held_entries() const noexcept { return in_flight_.size(); }

  // For the layers above.

  /// Posts a send, unless `op` has failed. An operation's k-th send to a rank matches that rank's
  /// k-th receive from this one, which must have the same size.
  void send_from(operation& op, request& req, int rank, const buffer_cursor& data);
  void send(operation& op, request& req, int rank, std::span<const std::byte> data) {
    send_from(op, req, rank, {data.data(), data.size()});
  }

  /// Call after a collective's first sends. If none was to the next rank, sends it a `check`.
  void send_check(operation& op);

  /// Cancels a single-copy send's exposure. Returns false if the receiver has read it all already.
  bool cancel_exposure(request& req) noexcept;

  // For the other parts only.

  /// Sends only an RTS for `size` bytes.
  void send_rts(operation& op, agreement_request& req, int rank, std::size_t size);

  /// Returns the send whose RTS has been written with that id, or null if there is none.
  request* find(int peer, std::uint64_t rts_id) noexcept { return in_flight_.find(peer, rts_id); }

  /// Returns false if it is too late to keep the message from its receive, which will succeed.
  /// Either way, `cancel` must follow.
  bool try_withhold(request& req) noexcept;
  void cancel(request& req, const error& cause, bool notify);

  /// Called when the link has written the whole of the request's frame.
  void on_written(request& req);

  bool on(int peer, frames::cts frame);
  bool on(int peer, frames::ats frame);
  bool on(int peer, frames::receive_failed frame, const error& cause);

 private:
  bool fails_for_absent(operation& op, request& req, int peer);
  bool expose(int peer, const operation& op, const buffer_cursor& data) noexcept;
  void start_rts(const operation& op, request& req, frame_type type);
  void enqueue(request& req);

  protocol& protocol_;
  id_map<request> in_flight_;
};

}  // namespace convene::mesh
