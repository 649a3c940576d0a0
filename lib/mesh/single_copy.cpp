// Single-copy messages: after the RTS, the receiver reads the data in the sender's memory.

#include <algorithm>

#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

using phase = request::phase;

// A slice is a whole number of frames, so that `data` frames can take over after any.
constexpr std::size_t frames_per_slice = 16;
// A smaller send may well be in a cache, from where one copy is the quicker.
constexpr std::size_t smallest_shared_send = std::size_t{2} << 20;

}  // namespace

/// Exposes `data` under the next RTS's id. A sender with nothing else to move does better to use
/// the ring, where two cores share the copying, than to leave it all to the receiver's system call.
bool protocol::expose(peer_state& p, const operation& op,
                      std::span<const std::byte> data) noexcept {
  if (p.remote() == nullptr || op.exposes == operation::exposure::none) return false;
  const bool idle = op.point_to_point()
                        ? p.receiving.empty() && data.size() >= smallest_shared_send
                        : op.sig.kind == detail::op_kind::broadcast && op.requests.empty();
  return p.remote()->expose(p.last_rts_sent + 1, data,
                            idle || op.exposes == operation::exposure::arena_only);
}

bool protocol::cancel_exposure(request& req) noexcept {
  if ((req.state != phase::queued && req.state != phase::rts_sent) || !req.head.is_single_copy())
    return true;
  link::remote_memory* remote = of(req.peer).remote();
  return remote == nullptr || remote->cancel(req.head.number);
}

bool protocol::begin_read(request& req) {
  link::remote_memory* remote = of(req.peer).remote();
  const auto found = remote != nullptr ? remote->find(req.head.number, req.size) : std::nullopt;
  if (!found) return false;
  req.state = phase::reading;
  req.source = found->view;
  req.address = found->address;
  remote_reads_.push_back(req);
  return true;
}

void protocol::read_remote() {
  request& req = remote_reads_.front();
  remote_reads_.pop_front();
  peer_state& p = of(req.peer);
  const std::uint64_t id = req.head.number;
  const std::size_t size = std::min(frames_per_slice * p.max_payload, req.size - req.moved);
  const std::byte* slice = (req.source != nullptr ? req.source : req.target) + req.moved;
  // A sender that has cancelled the exposure ignores the CTS, and its error is on its way.
  if (!p.remote()->is_exposed(id) ||
      (req.source == nullptr &&
       !p.remote()->read(req.address + req.moved, {req.target + req.moved, size}))) {
    return send_cts(req);
  }
  deliver(req, {slice, size});
  if (req.moved < req.size) return remote_reads_.push_back(req);
  if (!p.remote()->release(id)) {
    req.moved = 0;  // Any of it may have been read too late.
    return send_cts(req);
  }
  p.receiving.erase(id);
  send_control(req.peer, {.type = frame_type::ats, .number = id});
  complete(req);
}

bool protocol::on_ats(int peer, const header& head) {
  peer_state& p = of(peer);
  const auto found = p.sending.find(head.number);
  if (found == p.sending.end()) return true;  // The send has failed meanwhile.
  request& req = *found->second;
  if (req.state != phase::rts_sent || !req.head.is_single_copy()) return false;
  p.sending.erase(found);
  req.moved = req.size;
  complete(req);
  return true;
}

}  // namespace convene::mesh
