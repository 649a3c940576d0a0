// The node's handling of loans: offers whose receiver reads the data in the sender's memory.

#include <algorithm>

#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

using phase = transfer::phase;

// A slice is a whole number of frames, so that `data` frames can take over after any.
constexpr std::size_t frames_per_slice = 16;
// A smaller send may well be in a cache, from where one copy is the quicker.
constexpr std::size_t smallest_shared_send = std::size_t{2} << 20;

}  // namespace

/// Under the next ticket. A sender with nothing else to move does better to use the ring, where two
/// cores share the copying, than to leave it all to the receiver's system call.
bool node::lend(peer_state& p, const exchange& x, std::span<const std::byte> data) noexcept {
  if (p.loans() == nullptr || x.lends == exchange::lending::none) return false;
  const bool idle = x.point_to_point()
                        ? p.receiving.empty() && data.size() >= smallest_shared_send
                        : x.sig.kind == detail::op_kind::broadcast && x.transfers.empty();
  return p.loans()->lend(p.last_ticket + 1, data, idle || x.lends == exchange::lending::from_arena);
}

bool node::recall(transfer& t) noexcept {
  if ((t.state != phase::queued && t.state != phase::offered) || !t.head.is_loan()) return true;
  link::loan_desk* desk = of(t.peer).loans();
  return desk == nullptr || desk->recall(t.head.number);
}

bool node::borrow(transfer& t) {
  link::loan_desk* desk = of(t.peer).loans();
  const auto found = desk != nullptr ? desk->find(t.head.number, t.size) : std::nullopt;
  if (!found) return false;
  t.state = phase::borrowing;
  t.source = found->view;
  t.address = found->address;
  borrowing_.push_back(t);
  return true;
}

void node::read_loan() {
  transfer& t = borrowing_.front();
  borrowing_.pop_front();
  peer_state& p = of(t.peer);
  const std::uint64_t ticket = t.head.number;
  const std::size_t size = std::min(frames_per_slice * p.max_payload, t.size - t.moved);
  const std::byte* slice = (t.source != nullptr ? t.source : t.target) + t.moved;
  // The sender of a loan that has been recalled ignores the grant, and word of why is on its way.
  if (!p.loans()->stands(ticket) ||
      (t.source == nullptr && !p.loans()->read(t.address + t.moved, {t.target + t.moved, size}))) {
    return grant(t);
  }
  absorb(t, {slice, size});
  if (t.moved < t.size) return borrowing_.push_back(t);
  if (!p.loans()->give_back(ticket)) {
    t.moved = 0;  // Any of it may have been read too late.
    return grant(t);
  }
  p.receiving.erase(ticket);
  notify(t.peer, {.type = frame_type::returned, .number = ticket});
  complete(t);
}

bool node::on_returned(int peer, const header& head) {
  peer_state& p = of(peer);
  const auto found = p.sending.find(head.number);
  if (found == p.sending.end()) return true;  // Given up meanwhile.
  transfer& t = *found->second;
  if (t.state != phase::offered || !t.head.is_loan()) return false;
  p.sending.erase(found);
  t.moved = t.size;
  complete(t);
  return true;
}

}  // namespace convene::mesh
