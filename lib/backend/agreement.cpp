#include "backend/agreement.hpp"

#include <algorithm>

namespace convene::backends {
namespace {

using detail::op_kind;
using pledge = mesh::exchange::pledge;

/// A stamp is the clock and then the peer, so no two proposals are equal.
constexpr std::uint64_t tick = mesh::max_peers;

std::size_t others_in(const mesh::exchange& x) noexcept {
  return x.collective() ? static_cast<std::size_t>(x.home->ranks->size() - 1) : 0;
}

/// The signature covers every size but those of `all_to_all_v`.
std::size_t piece_for(const detail::request& args, const std::vector<std::size_t>& counts, int rank,
                      dtype type) noexcept {
  if (args.kind != op_kind::all_to_all_v) return 0;
  return counts[static_cast<std::size_t>(rank)] * size_of(type);
}

}  // namespace

agreement::entry::entry(mesh::exchange& x, const detail::request& arguments, core::pool& memory)
    : exchange(x),
      args(arguments),
      ties_(memory, 2 * others_in(x)),
      speaking_(x.collective() ? ties_.first(others_in(x)) : std::span(&x.own, 1)),
      hearing_(x.collective() ? ties_.last(others_in(x)) : speaking_) {}

std::vector<int> agreement::entry::unvouched() const {
  std::vector<int> ranks;
  for (const mesh::transfer& t : hearing_) {
    if (!t.vouched) ranks.push_back(t.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

void agreement::begin(entry& e) {
  mesh::exchange& x = e.exchange;
  const detail::request& args = e.args;
  x.bond = binding_ ? pledge::binding : pledge::loose;
  if (args.kind == op_kind::send) {
    e.stage_ = entry::stage::confirmed;  // It hears nothing before that, and its stamp confirms.
    return node_.announce(x, x.own, args.peer, args.in.bytes());
  }
  if (args.kind == op_kind::recv) return node_.expect(x, x.own, args.peer, args.out.bytes());

  const mesh::group& ranks = *x.home->ranks;
  for (std::size_t i = 0; i < e.speaking_.size(); ++i) {
    const int other = (ranks.rank() + 1 + static_cast<int>(i)) % ranks.size();
    node_.announce(x, e.speaking_[i], other,
                   piece_for(args, args.send_counts, other, args.in.type));
    node_.expect(x, e.hearing_[i], other, piece_for(args, args.recv_counts, other, args.out.type));
  }
  // Not now: the caller may be about to compute for a long time.
  node_.make_ready(x);
}

/// Goes on from the first tie that has not passed, or else starts afresh for the next test.
template <class Test>
bool agreement::all_ties(entry& e, Test passes) noexcept {
  while (e.heard_ < e.hearing_.size() && passes(e.hearing_[e.heard_])) ++e.heard_;
  if (e.heard_ < e.hearing_.size()) return false;
  e.heard_ = 0;
  return true;
}

void agreement::advance(entry& e) {
  using stage = entry::stage;
  using tie = const mesh::transfer&;
  if (e.stage_ == stage::gathering &&
      all_ties(e, [](tie t) { return t.state == mesh::transfer::phase::heard; })) {
    e.stage_ = stage::confirmed;
    for (tie t : e.speaking_) node_.confirm(t);
  }
  if (e.stage_ == stage::confirmed && all_ties(e, [](tie t) { return t.confirmed; })) propose(e);
  if (e.stage_ == stage::proposed && all_ties(e, [](tie t) { return t.stamp != 0; })) place(e);
  if (e.stage_ == stage::vouched && all_ties(e, [](tie t) { return t.vouched; })) {
    node_.untie(e.exchange);
    node_.make_ready(e.exchange);
  }
}

void agreement::propose(entry& e) {
  // Once it is committed it has left its lane, where a sweep would no longer find it.
  node_.bring_up_to_date(e.exchange);
  if (e.exchange.home == nullptr) return;
  e.stage_ = entry::stage::proposed;
  const auto rank = static_cast<std::uint64_t>(node_.rank());
  e.place_ = seat_ ? seat_->propose(tick, rank) : (clock_ += tick) + rank;
  proposed_.insert(proposed_.end(), e);
  if (binding_) node_.commit(e.exchange);
  for (const mesh::transfer& t : e.speaking_) node_.send_stamp(t, e.place_);
}

void agreement::place(entry& e) {
  e.unlink();
  e.stage_ = entry::stage::placed;
  for (const mesh::transfer& t : e.hearing_) e.place_ = std::max(e.place_, t.stamp);
  clock_ = std::max(clock_, e.place_ / tick * tick);
  if (seat_) seat_->witness(clock_);
  proposed_.insert(proposed_.end(), e);
}

/// The first that has not failed, which it also shows to the other worlds.
agreement::entry* agreement::show_first() {
  while (!proposed_.empty() && proposed_.begin()->exchange.home == nullptr)
    proposed_.erase(proposed_.begin());
  entry* first = proposed_.empty() ? nullptr : &*proposed_.begin();
  if (seat_) seat_->show(first != nullptr ? first->place_ : shared_order::nothing);
  return first;
}

agreement::entry* agreement::take_next() {
  entry* first = show_first();
  if (first == nullptr || first->stage_ != entry::stage::placed) return nullptr;
  if (seat_ && !seat_->has_turn()) return nullptr;
  first->unlink();
  return first;
}

void agreement::pass(entry& e) {
  e.unlink();
  if (seat_) show_first();
}

void agreement::succeed(entry& e) {
  if (e.exchange.home == nullptr) return;
  if (e.args.kind == op_kind::recv) {
    e.stage_ = entry::stage::vouched;
    return advance(e);
  }
  if (e.args.kind == op_kind::send) node_.vouch(e.exchange.own);
  node_.untie(e.exchange);
}

void agreement::vouch(entry& e) {
  if (e.exchange.home == nullptr) return;
  e.stage_ = entry::stage::vouched;
  for (const mesh::transfer& t : e.speaking_) node_.vouch(t);
  advance(e);
}

}  // namespace convene::backends
