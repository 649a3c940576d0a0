#include "mesh/protocol.hpp"

namespace convene::mesh {

void inline_messages::send(stream& s, std::string_view message, std::uint64_t label,
                           bool on_credit) {
  if (s.ended) return;
  if (on_credit) protocol_.peers[s.peer].credit.spend(message.size());
  protocol_.peers.totals.count_sent(message.size());
  protocol_.peers.send_control(s.peer, frames::stream_inline{s.address, label, on_credit}, message);
}

bool inline_messages::on(int peer, const header& head, const std::byte* payload) {
  if (!protocol_.peers[peer].credit.charge_peer(head)) return false;
  stream* const s = protocol_.streams.find(peer, head.as<frames::stream_inline>().address);
  if (s == nullptr || s->ended) {
    protocol_.peers.return_credit(peer, head);
    return true;
  }
  protocol_.peers.totals.bytes_received.add(head.length);
  protocol_.unexpected.add(s->inlines, {peer, head, head.length, payload, error()});
  if (s->user != nullptr) protocol_.operations.make_runnable(*s->user);
  return true;
}

void inline_messages::pop(stream& s) { protocol_.unexpected.discard(s.inlines.front()); }

bool inline_messages::is_flushed(const stream& s) const noexcept {
  const peer_state& p = protocol_.peers[s.peer];
  return !s.ended && !p.disconnected && p.out.controls_gone() == p.out.controls_queued();
}

void inline_messages::watch_flush(stream& s, flush_watch& watch) {
  watch.on = &s;
  watch.flushed = is_flushed(s);
  if (watch.flushed || s.ended) return;
  watch_link(s.peer, watch);
  s.watches.push_back(watch);
}

void inline_messages::watch_link(int peer, flush_watch& watch) {
  protocol_.peers.release_notices(peer);  // The mark counts them too.
  watch.mark = protocol_.peers[peer].out.controls_queued();
  watches_[peer].push_back(watch);
  on_written(peer);
}

void inline_messages::on_written(int peer) noexcept {
  list<flush_watch, in_queue>& waiting = watches_[peer];
  while (!waiting.empty() && waiting.front().mark <= protocol_.peers[peer].out.controls_gone()) {
    waiting.front().flushed = true;
    protocol_.operations.make_runnable(*waiting.front().user);
    unlink<in_owner>(waiting.front());
    waiting.pop_front();
  }
}

void inline_messages::acknowledge(stream& s, std::uint64_t batch) {
  if (s.ended) return;
  if (s.acks_due++ == 0) delayed_acks_.push_back(s);
  if (s.acks_due >= batch) send_ack(s);
}

void inline_messages::send_ack(stream& s) {
  unlink<in_delayed_acks>(s);
  protocol_.peers.send_control(s.peer, frames::stream_ack{s.address, std::exchange(s.acks_due, 0)});
}

void inline_messages::send_acks() {
  while (has_acks_due()) send_ack(delayed_acks_.front());
}

bool inline_messages::on(int peer, frames::stream_ack frame) noexcept {
  stream* const s = protocol_.streams.find(peer, frame.address);
  if (s == nullptr) return true;
  s->acks_received += frame.count;
  if (s->user != nullptr) protocol_.operations.make_runnable(*s->user);
  return true;
}

}  // namespace convene::mesh
