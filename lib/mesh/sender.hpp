#pragma once

#include "mesh/id_map.hpp"
#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Sends operations' messages. A small one goes eagerly, if there is credit. Any other begins with
/// an RTS. The receiver answers that with a CTS, for `data` frames, or reads the message in this
/// process's memory and then answers with an ATS.
class sender {
 public:
  sender(protocol& owner, int peers) : protocol_(owner), in_flight_(peers) {}
  void clear() noexcept { in_flight_.clear(); }
  std::size_t held_entries() const noexcept { return in_flight_.size(); }

  /// An operation's k-th send to a rank matches that rank's k-th receive from here, which has the
  /// same size. It does nothing once `op` has failed.
  void send_from(operation& op, request& req, int rank, const buffer_cursor& data);
  void send(operation& op, request& req, int rank, std::span<const std::byte> data) {
    send_from(op, req, rank, {data.data(), data.size()});
  }

  /// Call after a collective's first sends: if none was to the next rank, sends it the signature.
  void send_check(operation& op);

  /// Sends a `status_query` to each rank that is not known to have started the collective.
  void query_status(operation& op);

  /// Cancels a single-copy send's exposure. Returns false if the receiver has read it all already.
  bool cancel_exposure(request& req) noexcept;

  // The rest is for the other parts.

  /// Sends only an RTS for `size` bytes.
  void send_rts(operation& op, agreement_request& req, int rank, std::size_t size);

  /// The send whose RTS has been written with that id, or null if it has ended.
  request* find(int peer, std::uint64_t rts_id) noexcept { return in_flight_.find(peer, rts_id); }

  /// Returns false if it is too late to keep the message from its receive, which will succeed.
  bool try_withhold(request& req) noexcept;
  void cancel(request& req, const error& cause, bool notify);

  /// The link has taken the whole of the request's frame.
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
