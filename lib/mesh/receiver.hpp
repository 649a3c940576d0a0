#pragma once

#include "mesh/id_map.hpp"
#include "mesh/operation.hpp"

namespace convene::mesh {

/// Moves a message into the receive that it has matched. After an RTS, it either asks for `data`
/// frames with a CTS, or reads the message in the sender's memory and then sends an ATS. It alone
/// writes `request::remote` and a receive's `rts_id`, and advances a receive's `buffer`.
class receiver {
 public:
  receiver(protocol& owner, int peers) : protocol_(owner), in_flight_(peers) {}
  void clear() noexcept { in_flight_.clear(); }
  std::size_t held_entries() const noexcept { return in_flight_.size(); }

  // For the layers above.

  /// Whether any receive has a single-copy message to read. `read_remote` requires that, and reads
  /// a bounded part of one message; the receives take turns.
  bool has_remote_reads() const noexcept { return !remote_reads_.empty(); }
  void read_remote();

  // For the other parts only.

  /// Returns the receive that has matched the peer's RTS with that id, or null if there is none.
  request* find(int peer, std::uint64_t rts_id) noexcept { return in_flight_.find(peer, rts_id); }
  bool is_busy(int peer) noexcept { return in_flight_.has_any(peer); }

  /// Hands the message's next bytes to the sink, or copies them unless they are already in place.
  void deliver(request& req, std::span<const std::byte> bytes);

  void answer_rts(request& req, const header& rts);
  void cancel(request& req, const error& cause, bool notify);

  /// Called when the link to `peer` has ended, after which its memory must not be read.
  void stop_reading(int peer) noexcept;

  bool on(int peer, frames::data frame, std::span<const std::byte> payload);
  bool on(int peer, frames::send_failed frame, const error& cause);

 private:
  bool begin_read(request& req);
  void send_cts(request& req);

  protocol& protocol_;
  id_map<request> in_flight_;
  list<request, in_queue> remote_reads_;
};

}  // namespace convene::mesh
