#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

// One call of `read_remote` reads at most this many frames' worth, to keep the loop responsive.
constexpr std::size_t frames_per_slice = 8;

/// Whether the message's next `size` bytes begin and end between elements, whatever its dtype.
bool are_whole_elements(const buffer_cursor& buffer, std::size_t size) noexcept {
  constexpr std::size_t largest = link::transport::payload_multiple;
  return buffer.offset() % largest == 0 && (size % largest == 0 || size == buffer.remaining());
}

}  // namespace

void receiver::deliver(request& req, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  protocol_.peers.totals.bytes_received.add(bytes.size());
  if (req.sink != nullptr && are_whole_elements(req.buffer, bytes.size()) &&
      req.sink->consume(req, bytes)) {
    return req.buffer.advance(bytes.size());
  }
  // A link may have read the bytes straight into their place.
  if (req.buffer.peek(bytes.size()).data() != bytes.data())
    req.buffer.unpack(bytes, req.owner->bypass_cache && req.sink == nullptr);
  req.buffer.advance(bytes.size());
}

void receiver::answer_rts(request& req, const header& rts) {
  req.rts_id = rts.fields.rts_id;
  in_flight_.add(req.peer, req.rts_id, req);
  if (req.owner->is_offloaded()) {
    req.state = request::phase::matched;
    protocol_.operations.make_runnable(*req.owner);
  } else if (rts.type != frame_type::single_copy_rts || !begin_read(req)) {
    send_cts(req);
  }
}

void receiver::send_cts(request& req) {
  req.state = request::phase::cts_sent;
  protocol_.peers.send_control(req.peer, frames::cts{req.rts_id, req.buffer.offset()});
}

bool receiver::on(int peer, frames::data frame, std::span<const std::byte> payload) {
  request* const req = find(peer, frame.rts_id);
  if (req == nullptr) return true;
  if (req->state != request::phase::cts_sent || payload.size() > req->buffer.remaining())
    return false;
  deliver(*req, payload);
  if (req->buffer.remaining() > 0) return !payload.empty();
  in_flight_.erase(peer, frame.rts_id);
  protocol_.operations.complete(*req);
  return true;
}

/// Returns false if the sender's region is no longer exposed, or cannot be mapped. So it does if a
/// strided buffer would take a system call for each run.
bool receiver::begin_read(request& req) {
  link::remote_memory* const remote = protocol_.peers[req.peer].remote();
  const auto found = remote != nullptr ? remote->find(req.rts_id, req.buffer.size()) : std::nullopt;
  if (!found || (found->view == nullptr && !req.buffer.is_contiguous())) return false;
  req.state = request::phase::reading;
  req.remote = *found;
  remote_reads_.push_back(req);
  return true;
}

void receiver::read_remote() {
  request& req = remote_reads_.front();
  remote_reads_.pop_front();
  const peer_state& p = protocol_.peers[req.peer];
  link::remote_memory& remote = *p.remote();
  // A sender that has cancelled the exposure ignores the CTS, and its error is on its way.
  if (!remote.is_exposed(req.rts_id)) return send_cts(req);

  const std::size_t most =
      req.buffer.has_short_runs() ? req.buffer.step_bytes() : frames_per_slice * p.max_payload;
  const std::size_t size = std::min(most, req.buffer.remaining());
  if (req.remote.view != nullptr) {
    deliver(req, {req.remote.view + req.buffer.offset(), size});
  } else {
    const std::span<std::byte> place = req.buffer.peek(size);
    if (!remote.read(req.remote.address + req.buffer.offset(), place)) return send_cts(req);
    deliver(req, place);
  }
  if (req.buffer.remaining() > 0) return remote_reads_.push_back(req);
  if (!remote.release(req.rts_id)) {
    req.buffer.rewind();  // Any part may have been read after the memory became invalid.
    return send_cts(req);
  }
  in_flight_.erase(req.peer, req.rts_id);
  protocol_.peers.send_control(req.peer, frames::ats{req.rts_id});
  protocol_.operations.complete(req);
}

/// The receives stay pending: if the peer had left first, the frame that fails them is yet to come.
void receiver::stop_reading(int peer) noexcept {
  remote_reads_.remove_and_dispose_if([peer](const request& req) { return req.peer == peer; },
                                      [](request* req) { req->state = request::phase::cts_sent; });
}

void receiver::cancel(request& req, const error& cause, bool notify) {
  in_flight_.erase(req.peer, req.rts_id);
  if (notify && req.owner->point_to_point())
    protocol_.peers.send_control(req.peer, frames::receive_failed{req.rts_id},
                                 core::encoded(cause));
}

bool receiver::on(int peer, frames::send_failed frame, const error& cause) {
  request* const req = find(peer, frame.rts_id);
  req != nullptr ? protocol_.operations.fail_with_peer(*req, cause)
                 : protocol_.unexpected.fail_rts(peer, frame.rts_id, cause);
  return true;
}

}  // namespace convene::mesh
