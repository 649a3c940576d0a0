#include "mesh/unexpected_store.hpp"

namespace convene::mesh {

void unexpected_store::add(queue& in, const incoming& frame) {
  const std::size_t stored = unexpected_frame::stored_for(frame.head);
  auto* waiting = new (pool_.allocate(sizeof(unexpected_frame) + stored)) unexpected_frame;
  all_.push_back(*waiting);
  waiting->head = frame.head;
  waiting->peer = frame.peer;
  waiting->size = frame.size;
  waiting->arrival = ++arrivals_;
  waiting->failure = frame.failure;
  // Credit already bounds the bytes of the frames that took any.
  const std::size_t bulk = frame.head.credit() > 0 ? 0 : stored / quota_charge::bytes;
  waiting->charge =
      quota_charge(peers_[frame.peer].quota_used, quota_charge::weight_with(frame.failure) + bulk);
  if (stored > 0) std::memcpy(waiting->payload(), frame.payload, stored);
  if (is_rts(frame.head.type)) rts_.add(frame.peer, frame.head.fields.rts_id, *waiting);
  in.push_back(*waiting);
}

void unexpected_store::release(unexpected_frame& waiting) noexcept {
  if (is_rts(waiting.head.type)) rts_.erase(waiting.peer, waiting.head.fields.rts_id);
  const std::size_t size = sizeof(unexpected_frame) + waiting.stored();
  waiting.~unexpected_frame();
  pool_.deallocate(&waiting, size);
}

void unexpected_store::discard(unexpected_frame& waiting) {
  peers_.return_credit(waiting.peer, waiting.head);
  release(waiting);
}

void unexpected_store::discard_all(queue& in) {
  while (!in.empty()) discard(in.front());
}

void unexpected_store::discard_collectives(context& ctx, std::uint64_t first, std::uint64_t end) {
  for (auto it = ctx.unexpected.lower_bound(first);
       it != ctx.unexpected.end() && (it->first < end || end == endless);) {
    discard_all(it->second);
    it = ctx.unexpected.erase(it);
  }
}

bool unexpected_store::discard_next_tagged(context& ctx) {
  if (ctx.tags.empty()) return false;
  queue& first = ctx.tags.begin()->second.unexpected;
  if (!first.empty()) {
    peers_.release_notices(first.front().peer);  // Its send may be waiting for this rank's `leave`.
    discard(first.front());
  }
  if (first.empty()) ctx.tags.erase(ctx.tags.begin());
  return true;
}

void unexpected_store::fail_rts(int peer, std::uint64_t id, const error& cause) noexcept {
  unexpected_frame* const waiting = rts_.find(peer, id);
  if (waiting == nullptr) return;
  waiting->failure = cause;
  waiting->charge = quota_charge(peers_[peer].quota_used, quota_charge::weight_with(cause));
}

}  // namespace convene::mesh
