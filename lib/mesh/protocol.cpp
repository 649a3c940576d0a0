#include "mesh/protocol.hpp"

#include <algorithm>
#include <bit>

namespace convene::mesh {
namespace {

bool carries_error(const header& head) noexcept {
  using enum frame_type;
  return head.type == tombstone || head.type == send_failed || head.type == receive_failed ||
         head.type == failed || head.type == broken || head.type == shrinking ||
         head.type == vote_failed || (head.type == stream_close && head.length > 0);
}

}  // namespace

limits limits::for_size(int size) noexcept {
  const std::size_t share = (std::size_t{8} << 20) / static_cast<std::size_t>(size);
  return {.bytes = std::max(share, std::size_t{32} << 10), .quota = std::size_t{1} << 19};
}

protocol::protocol(int rank, int size, const limits& most, core::pool& memory)
    : pool(memory),
      peers(rank, size, most.bytes),
      operations(*this),
      sends(*this, size),
      matching(*this, size),
      receives(*this, size),
      one_steps(*this, size),
      unexpected(peers, pool),
      offloads(*this),
      queries(*this),
      contexts(*this, size, most.prompt_lane_size),
      streams(*this, size),
      inlines(*this, size),
      votes(*this),
      evictions(*this),
      failures(*this),
      losses(*this, size),
      quotas(*this, peers, most.quota),
      sweeps(*this, most.slice) {
  try {
    world_ = &contexts.open_world();
  } catch (...) {
    clear();
    throw;
  }
}

/// The parts walk only the lists that own things, since after an exception other pointers may be
/// invalid.
void protocol::clear() noexcept {
  peers.clear();
  sends.clear();
  receives.clear();
  one_steps.clear();
  unexpected.clear();
  streams.clear();
  contexts.clear();
  sweeps.clear();
}

std::size_t protocol::held_entries() const noexcept {
  std::size_t count = sends.held_entries() + receives.held_entries() + unexpected.held_entries() +
                      contexts.held_entries() + streams.held_entries();
  for (int peer = 0; peer < size(); ++peer) count += peers[peer].quota_used.get();
  return count;
}

std::size_t protocol::outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) {
  return peers.gather(peer, frames, bytes);
}

void protocol::buffered(int peer, std::size_t bytes) noexcept {
  peers[peer].out.mark_buffered(bytes);
}

void protocol::written(int peer, std::size_t bytes) {
  peers.note_written(peer);
  peers[peer].out.consume(bytes, [this](request& req) { sends.on_written(req); });
  inlines.on_written(peer);
}

void protocol::disconnected(int peer, const core::disconnection& end) {
  if (peers[peer].disconnected) return;
  peers.disconnect(peer);
  receives.stop_reading(peer);
  losses.on_disconnected(peer, end);
}

std::byte* protocol::receive_buffer(int peer, const link::frame_head& raw) {
  const auto head = std::bit_cast<header>(raw);
  const request* req = nullptr;
  if (head.type == frame_type::data) req = receives.find(peer, head.as<frames::data>().rts_id);
  if (head.type == frame_type::eager) req = matching.find_posted(peer, head.fields);
  if (req == nullptr || req->owner->is_offloaded()) return nullptr;
  const std::span<std::byte> place = req->buffer.peek(head.length);
  return place.size() == head.length ? place.data() : nullptr;
}

bool protocol::received(int peer, const link::frame_head& raw, const std::byte* payload) {
  if (peers[peer].disconnected) return true;
  const bool well_formed = dispatch(peer, std::bit_cast<header>(raw), payload);
  contexts.collect();
  return well_formed && quotas.enforce(peer);
}

template <class Frame, class Part, class... Payload>
bool protocol::dispatch_to_context(Part& part, int peer, const header& head,
                                   const Payload&... payload) {
  const auto frame = head.as<Frame>();
  context* const ctx = contexts.find(peer, frame.context_id);
  if (ctx == nullptr) return contexts.has_opened(peer, frame.context_id);
  if (ctx->opened()) sweeps.bring_up_to_date(*ctx);  // So that an earlier failure wins.
  return part.on(*ctx, peer, frame, payload...);
}

bool protocol::dispatch_notices(int peer, std::span<const std::byte> payload) {
  if (payload.size() > frames::notices::max_headers * sizeof(header)) return false;
  for (; payload.size() >= sizeof(header); payload = payload.subspan(sizeof(header))) {
    header head;
    std::memcpy(static_cast<void*>(&head), payload.data(), sizeof head);
    if ((head.type != frame_type::open && head.type != frame_type::leave) || head.length != 0 ||
        !dispatch(peer, head, nullptr)) {
      return false;
    }
    contexts.collect();
  }
  return payload.empty();
}

bool protocol::dispatch(int peer, const header& head, const std::byte* payload) {
  const std::string_view text(reinterpret_cast<const char*>(payload), head.length);
  error cause;
  if (carries_error(head)) {
    if (head.length <= core::encoder::max_error_bytes) cause = core::decoder(text).get_error();
    if (!cause) return false;
  }
  switch (head.type) {
    case frame_type::eager:
    case frame_type::rts:
    case frame_type::single_copy_rts:
    case frame_type::tombstone:
    case frame_type::check:
    case frame_type::status_query:
      return matching.on(peer, head, payload, cause);
    case frame_type::status:
      return dispatch_to_context<frames::status>(queries, peer, head, text);
    case frame_type::cts:
      return sends.on(peer, head.as<frames::cts>());
    case frame_type::ats:
      return sends.on(peer, head.as<frames::ats>());
    case frame_type::receive_failed:
      return sends.on(peer, head.as<frames::receive_failed>(), cause);
    case frame_type::data:
      return receives.on(peer, head.as<frames::data>(), {payload, head.length});
    case frame_type::send_failed:
      return receives.on(peer, head.as<frames::send_failed>(), cause);
    case frame_type::agreement:
      return offloads.on(peer, head.as<frames::agreement>());
    case frame_type::open:
      return contexts.on(peer, head.as<frames::open>());
    case frame_type::leave:
      return dispatch_to_context<frames::leave>(contexts, peer, head);
    case frame_type::notices:
      return dispatch_notices(peer, {payload, head.length});
    case frame_type::failed:
      return dispatch_to_context<frames::failed>(failures, peer, head, cause);
    case frame_type::broken:
      return dispatch_to_context<frames::broken>(failures, peer, head, cause);
    case frame_type::vote:
      return dispatch_to_context<frames::vote>(votes, peer, head, text);
    case frame_type::vote_failed:
      return dispatch_to_context<frames::vote_failed>(votes, peer, head, cause);
    case frame_type::shrinking:
      peers.release_notices(peer);  // Its shrink may be waiting for this rank's `leave`.
      return dispatch_to_context<frames::shrinking>(votes, peer, head, cause);
    case frame_type::excluded:
      return dispatch_to_context<frames::excluded>(votes, peer, head);
    case frame_type::evicted:
      return dispatch_to_context<frames::evicted>(evictions, peer, head);
    case frame_type::credit:
      return peers[peer].credit.on(head.as<frames::credit>());
    case frame_type::out_of_memory:
      losses.on_out_of_memory(peer);
      return true;
    case frame_type::unreachable:
      return losses.on(peer, head.as<frames::unreachable>(), text);
    case frame_type::stream_open:
      return streams.on(peer, head.as<frames::stream_open>(), text);
    case frame_type::stream_close:
      return streams.on(peer, head.as<frames::stream_close>(), cause);
    case frame_type::stream_inline:
      return inlines.on(peer, head, payload);
    case frame_type::stream_ack:
      return inlines.on(peer, head.as<frames::stream_ack>());
  }
  return false;
}

}  // namespace convene::mesh
