// The node's handling of the frames that carry messages.

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/failure.hpp"
#include "mesh/node.hpp"
#include "tensor/kernels.hpp"

namespace convene::mesh {
namespace {

using phase = transfer::phase;

bool carries_cause(frame_type type) noexcept {
  return type == frame_type::withdrawn || type == frame_type::revoke ||
         type == frame_type::refuse || type == frame_type::failed || type == frame_type::broken ||
         type == frame_type::shrinking || type == frame_type::shrink_failed;
}

bool is_message(frame_type type) noexcept {
  return type != frame_type::check && type != frame_type::probe;
}

transfer* first_posted(inbox& box, int peer) noexcept {
  const auto found = std::find_if(box.posted.begin(), box.posted.end(),
                                  [peer](const transfer& t) { return t.peer == peer; });
  return found == box.posted.end() ? nullptr : &*found;
}

error disagreement(int a, std::string_view a_did, int b, std::string_view b_did) {
  if (b < a) {
    std::swap(a, b);
    std::swap(a_did, b_did);
  }
  return error(errc::mismatch, fmt::format("rank {} {}, but rank {} {}", a, a_did, b, b_did),
               a == b ? std::vector{a} : std::vector{a, b});
}

}  // namespace

bool node::received(int peer, const link::frame_head& raw, const std::byte* payload) {
  if (of(peer).gone) return true;
  const bool well_formed = dispatch(peer, std::bit_cast<header>(raw), payload);
  if (!untidy_.empty()) tidy_lanes();
  if (of(peer).records <= limits_.records || !well_formed) return well_formed;
  if (peer != rank_) return shed(peer);
  shed_own();
  return true;
}

bool node::dispatch(int peer, const header& head, const std::byte* payload) {
  peer_state& p = of(peer);
  error cause;
  if (carries_cause(head.type) || (head.type == frame_type::hang_up && head.length > 0)) {
    if (head.length > core::encoder::max_error_bytes) return false;
    cause = core::decoder({reinterpret_cast<const char*>(payload), head.length}).get_error();
    if (!cause) return false;
  }
  std::uint64_t size = head.length;
  switch (head.type) {
    case frame_type::message:
      p.spent += charge_for(head.length);
      return p.spent <= limits_.bytes && route({peer, head, size, payload, cause});
    case frame_type::offer:
      if (head.length != sizeof size || head.number <= p.last_offer) return false;
      p.last_offer = head.number;
      std::memcpy(&size, payload, sizeof size);
      return route({peer, head, size, nullptr, cause});
    case frame_type::check:
    case frame_type::probe:
    case frame_type::withdrawn:
      return head.point_to_point() == is_message(head.type) &&
             route({peer, head, 0, nullptr, cause});
    case frame_type::grant:
      return on_grant(peer, head);
    case frame_type::returned:
      return on_returned(peer, head);
    case frame_type::data:
      return on_data(peer, head, payload);
    case frame_type::confirm:
    case frame_type::stamp:
    case frame_type::vouch:
      return on_word(peer, head);
    case frame_type::credit:
      if (head.number > limits_.bytes - p.credit) return false;
      p.credit += head.number;
      return true;
    case frame_type::exhausted:
      p.loss = errc::limit_exceeded;
      return true;
    case frame_type::unreachable:
      return on_unreachable(peer, head, payload);
    case frame_type::open:
      return on_open(peer, head);
    case frame_type::dial:
      return on_dial(peer, head);
    case frame_type::note:
      if (head.is_charged()) p.spent += charge_for(head.length);
      if (p.spent > limits_.bytes) return false;
      on_note({peer, head, size, payload, cause});
      return true;
    case frame_type::receipt:
      on_receipt(peer, head);
      return true;
    case frame_type::hang_up:
      on_hang_up(peer, head, cause);
      return true;
    default:
      return on_notice(peer, head, payload, cause);
  }
}

std::byte* node::landing(int peer, const link::frame_head& raw) {
  const auto head = std::bit_cast<header>(raw);
  const transfer* t = nullptr;
  if (head.type == frame_type::data) {
    const auto found = of(peer).receiving.find(head.number);
    if (found != of(peer).receiving.end()) t = found->second;
  } else if (head.type == frame_type::message && !head.point_to_point()) {
    // A user's receive must not match before the message is whole, or cancelling it would lose
    // that.
    const lane* l = named_by(peer, head.lane);
    exchange* x = l == nullptr ? nullptr : l->find(head.sequence);
    if (x != nullptr && agree(x->sig, head.sig)) t = first_posted(x->messages, peer);
  }
  const bool fits = t != nullptr && !t->owner->has_ties() && head.length <= t->size - t->moved;
  return fits ? t->target + t->moved : nullptr;
}

bool node::route(const incoming& frame) {
  const header& head = frame.head;
  lane* const home = named_by(frame.peer, head.lane);
  if (home == nullptr || home->left || home->broken) {
    free_budget(frame.peer, head);
    return head.lane <= of(frame.peer).last_name;
  }
  lane& l = *home;
  lane::member& sender = l.of(frame.peer);
  if (head.point_to_point() && head.sequence >= line::first_tag) {
    line* const w = find_line(frame.peer, head.sequence - line::first_tag);
    w != nullptr && w->home == home ? accept(w->messages, frame) : free_budget(frame.peer, head);
    return true;
  }
  if (head.point_to_point()) {
    accept(l.tags[lane::tag_key(frame.peer, head.sequence)], frame);
    l.tidy(frame.peer, head.sequence);
    return true;
  }

  sender.started = std::max(sender.started, head.sequence + 1);
  exchange* x = l.find(head.sequence);
  if (x != nullptr && inspect(*x, frame.peer, head)) {
    if (is_message(head.type)) accept(x->messages, frame);
  } else if (head.sequence >= l.started && !l.doomed.find(head.sequence)) {
    park(l.early[head.sequence], frame);
  } else {
    if (head.type == frame_type::probe) report_progress(l, frame.peer);
    free_budget(frame.peer, head);
  }
  return true;
}

void node::report_progress(const lane& l, int peer) {
  // A peer that asks without ever reading must not fill the outbox.
  if (!l.opened() || of(peer).out.notices_held() > limits_.records) return;
  notify(peer, {.type = frame_type::progress, .lane = l.name, .sequence = l.started});
}

/// Compares the signatures, and returns whether they agree. If not, the lane is broken.
bool node::inspect(exchange& x, int peer, const header& head) {
  if (!agree(x.sig, head.sig)) {
    const group& ranks = *x.home->ranks;
    break_lane(*x.home, disagreement(ranks.rank(), "called " + to_string(x.sig),
                                     ranks.rank_of(peer), "called " + to_string(head.sig)));
    return false;
  }
  if (head.type == frame_type::probe) report_progress(*x.home, peer);
  if (peer == x.home->ranks->previous() && !std::exchange(x.heard_previous, true)) make_ready(x);
  return true;
}

void node::adopt_early(exchange& x, lane& l) {
  auto entry = l.early.extract(l.early.begin());
  list<arrival, in_queue>& queue = entry.mapped();
  while (!queue.empty()) {
    arrival& waiting = queue.front();
    queue.pop_front();
    if (x.home != nullptr && inspect(x, waiting.peer, waiting.head) &&
        is_message(waiting.head.type)) {
      x.messages.arrived.push_back(waiting);
    } else {
      free_budget(waiting.peer, waiting.head);
      release(waiting);
    }
  }
}

void node::accept(inbox& box, const incoming& frame) {
  if (transfer* t = first_posted(box, frame.peer)) {
    unlink<in_queue>(*t);
    match(*t, frame);
  } else {
    park(box.arrived, frame);
  }
}

void node::match_arrival(transfer& t, arrival& waiting) {
  unlink<in_queue>(waiting);
  match(t, {waiting.peer, waiting.head, waiting.size, waiting.payload(), waiting.withdrawn});
  release(waiting);
}

void node::match(transfer& t, const incoming& frame) {
  exchange& x = *t.owner;
  const header& head = frame.head;
  free_budget(frame.peer, head);
  if (frame.withdrawn) {
    abandon(x, frame.withdrawn, false);
  } else if (frame.size != t.size || !agree(x.sig, head.sig) ||
             (x.has_ties() && head.type != frame_type::offer)) {
    const error cause =
        disagreement(t.rank, "sends " + name_amount(head.sig, frame.size), x.home->ranks->rank(),
                     "expects " + name_amount(x.sig, t.size));
    if (!x.point_to_point()) return break_lane(*x.home, cause);
    if (head.type == frame_type::offer) {
      notify(frame.peer, {.type = frame_type::refuse, .number = head.number}, encoded(cause));
    }
    abandon(x, cause, false);
  } else if (head.type == frame_type::message) {
    absorb(t, {frame.payload, head.length});
    complete(t);
  } else if (is_absent(*x.home, frame.peer)) {
    strand(x, frame.peer);
  } else {
    t.head.number = head.number;
    of(frame.peer).receiving.emplace(head.number, &t);
    if (x.has_ties()) {
      t.state = phase::heard;
      make_ready(x);
    } else if (!head.is_loan() || !borrow(t)) {
      grant(t);
    }
  }
}

void node::grant(transfer& t) {
  t.state = phase::granted;
  notify(t.peer, {.type = frame_type::grant, .sequence = t.moved, .number = t.head.number});
}

void node::absorb(transfer& t, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  std::byte* place = t.target + t.moved;
  if ((t.sink == nullptr || !t.sink->consume(t, bytes)) && place != bytes.data()) {
    kernels::copy(place, bytes, t.owner->past_cache && t.sink == nullptr);
  }
  t.moved += bytes.size();
  traffic_.bytes_received.add(bytes.size());
}

bool node::on_grant(int peer, const header& head) {
  peer_state& p = of(peer);
  const auto found = p.sending.find(head.number);
  if (found == p.sending.end()) return true;  // Given up meanwhile.
  transfer& t = *found->second;
  if (t.state != phase::offered || t.owner->has_ties()) return false;
  if (head.sequence > 0 && (!t.head.is_loan() || head.sequence >= t.size)) return false;
  recall(t);
  t.moved = head.sequence;
  t.state = phase::streaming;
  p.out.push_data(t, p.max_payload);
  want_write(peer);
  return true;
}

bool node::on_data(int peer, const header& head, const std::byte* payload) {
  peer_state& p = of(peer);
  const auto found = p.receiving.find(head.number);
  if (found == p.receiving.end()) return true;  // Given up meanwhile.
  transfer& t = *found->second;
  if (t.state != phase::granted) return false;
  if (head.length != std::min<std::uint64_t>(p.max_payload, t.size - t.moved)) return false;
  absorb(t, {payload, head.length});
  if (t.moved == t.size) {
    p.receiving.erase(found);
    complete(t);
  }
  return true;
}

void node::park(list<arrival, in_queue>& queue, const incoming& frame) {
  const std::size_t stored = arrival::stored_for(frame.head);
  auto* waiting = new (pool_.allocate(sizeof(arrival) + stored)) arrival;
  arrivals_.push_back(*waiting);
  waiting->head = frame.head;
  waiting->peer = frame.peer;
  waiting->size = frame.size;
  waiting->withdrawn = frame.withdrawn;
  const std::size_t bulk = frame.head.is_charged() ? 0 : stored / record::bytes;
  waiting->kept = record(of(frame.peer).records, record::weight_with(frame.withdrawn) + bulk);
  if (stored > 0) std::memcpy(waiting->payload(), frame.payload, stored);
  if (frame.head.type == frame_type::offer)
    of(frame.peer).offers.emplace(frame.head.number, waiting);
  queue.push_back(*waiting);
}

void node::release(arrival& waiting) noexcept {
  if (waiting.head.type == frame_type::offer) of(waiting.peer).offers.erase(waiting.head.number);
  const std::size_t size = sizeof(arrival) + waiting.stored();
  waiting.~arrival();
  pool_.deallocate(&waiting, size);
}

void node::discard_all(list<arrival, in_queue>& queue) {
  while (!queue.empty()) {
    free_budget(queue.front().peer, queue.front().head);
    release(queue.front());
  }
}

/// Credit goes back in batches, so that it adds few frames.
void node::free_budget(int peer, const header& head) {
  if (!head.is_charged()) return;
  peer_state& p = of(peer);
  p.freed += charge_for(head.length);
  if (p.freed < limits_.bytes / 4) return;
  p.spent -= p.freed;
  notify(peer, {.type = frame_type::credit, .number = std::exchange(p.freed, 0)});
}

}  // namespace convene::mesh
