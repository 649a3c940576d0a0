#include "mesh/peer_table.hpp"

#include <algorithm>

namespace convene::mesh {
namespace {

// Limits `write_now`: an operation may send to every peer in one step, and a step must be short.
constexpr std::size_t max_direct_payload = std::size_t{8} << 10;

}  // namespace

peer_table::peer_table(int rank, int size, std::size_t credit) : rank_(rank), peers_(size) {
  for (peer_state& p : peers_) p.credit = credit_account(credit);
  with_new_bytes_.reserve(static_cast<std::size_t>(size));
}

void peer_table::clear() noexcept {
  for (int peer = 0; peer < size(); ++peer) {
    disconnect(peer);
    peers_[peer].writing = false;
  }
  while (has_dropped()) discard_dropped();
  new_writers_.clear();
  writers_ = 0;
  holds_notices_ = false;
}

void peer_table::disconnect(int peer) noexcept {
  peers_[peer].disconnected = true;
  peers_[peer].out.drop_into(dropped_);
}

bool peer_table::write_now(peer_state& p, const header& head, const std::byte* payload) noexcept {
  if (head.length > max_direct_payload || !p.can_write_now(head.length)) return false;
  p.rings->out.push(&head, {payload, head.length});
  used_rings_ = true;
  return true;
}

void peer_table::want_write(int peer) {
  if (std::exchange(peers_[peer].writing, true)) return;
  new_writers_.push_back(peer);
  ++writers_;
}

void peer_table::send_control(int peer, header head, std::string_view payload) {
  peer_state& p = peers_[peer];
  head.length = static_cast<std::uint32_t>(payload.size());
  if (p.disconnected) return;
  if (head.type != frame_type::stream_inline) totals.control_frames_sent.add();
  if (write_now(p, head, reinterpret_cast<const std::byte*>(payload.data()))) return;
  p.out.push_control(head, std::string(payload));
  want_write(peer);
}

void peer_table::send_to_members(const context& ctx, const header& head, std::string_view payload) {
  if (ctx.id == context::no_id) return;
  for (const int peer : ctx.ranks->peers()) {
    if (peer != rank_) send_control(peer, head, payload);
  }
}

void peer_table::hold_notice(int peer, const header& head) {
  peer_state& p = peers_[peer];
  if (p.disconnected) return;
  const bool has_others = !p.out.empty();
  const std::size_t most = std::min(p.max_payload, frames::notices::max_headers * sizeof head);
  holds_notices_ = true;
  if (!p.out.push_notice(head, most)) return;
  totals.control_frames_sent.add();
  if (has_others) want_write(peer);
}

void peer_table::release_notices() {
  for (int peer = 0; holds_notices_ && peer < size(); ++peer) release_notices(peer);
  holds_notices_ = false;
}

void peer_table::rely_on_written(const group& ranks) noexcept {
  std::erase_if(with_new_bytes_, [&](int peer) {
    if (ranks.rank_of(peer) < 0) return false;
    peers_[peer].out.rely_on_written();
    peers_[peer].has_new_bytes = false;
    return true;
  });
}

void peer_table::return_credit(int peer, const header& head) {
  if (const std::size_t bytes = peers_[peer].credit.release(head))
    send_control(peer, frames::credit{bytes});
}

std::size_t peer_table::gather(int peer, std::span<link::frame> frames,
                               std::size_t bytes) noexcept {
  peer_state& p = peers_[peer];
  if (!p.out.empty()) return p.out.gather(frames, bytes);
  if (std::exchange(p.writing, false)) --writers_;
  return 0;
}

bool peer_table::has_output() const noexcept {
  return has_writers() &&
         std::ranges::any_of(peers_, [](const peer_state& p) { return !p.out.empty(); });
}

control_mark peer_table::mark_controls(const group& ranks) const {
  control_mark mark;
  for (const int peer : ranks.peers()) {
    const send_queue& out = peers_[peer].out;
    if (out.controls_gone() < out.controls_queued()) mark.emplace_back(peer, out.controls_queued());
  }
  return mark;
}

bool peer_table::has_sent(const control_mark& mark) const noexcept {
  return std::ranges::all_of(mark, [this](const auto& entry) {
    return peers_[entry.first].out.controls_gone() >= entry.second;
  });
}

}  // namespace convene::mesh
