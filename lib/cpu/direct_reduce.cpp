// Reductions run in rounds of bounded size. Two rounds are in flight at a time, so that one round's
// data travels while the other's is folded.

#include <algorithm>
#include <optional>

#include "cpu/direct.hpp"
#include "cpu/fold_step.hpp"
#include "cpu/routes.hpp"

namespace convene::cpu::direct {
namespace {

using detail::op_kind;

constexpr std::size_t cache_line = 64;

/// `whole.subspan(offset, size)`, clipped to the end of `whole`.
template <class Byte>
std::span<Byte> part(std::span<Byte> whole, std::size_t offset, std::size_t size) noexcept {
  offset = std::min(offset, whole.size());
  return whole.subspan(offset, std::min(size, whole.size() - offset));
}

/// The part of this rank's input that goes into `rank`'s result.
std::span<const std::byte> input_for(const call& c, int rank) noexcept {
  const std::span in(c.args.in.data, c.args.in.bytes());
  if (c.args.kind != op_kind::reduce_scatter) return c.args.uses_output(rank) ? in : in.first(0);
  return in.subspan(static_cast<std::size_t>(rank) * c.args.out.bytes(), c.args.out.bytes());
}

void post_segment(call& c, fold_step& step, std::size_t offset, std::size_t size) {
  for (int distance = 1; distance < c.size; ++distance) {
    const int peer = c.ahead(distance);
    step.send(peer, part(input_for(c, peer), offset, size));
  }
  const auto own = part(input_for(c, c.rank), offset, size);
  step.receive(own, own.empty() ? nullptr : c.args.out.data + offset);
}

/// One round of `reduce_in_shares`. A chunk of the input has a share for each owner. `scatter`
/// sends the shares to their owners, `fold` reduces this rank's, and `gather` sends the results.
class share_round {
 public:
  share_round(call& c, std::size_t share, int owners)
      : fold(c, share),
        result_(c.pool, c.args.uses_output(c.rank) ? 0 : share),
        gathering_(c, 2 * (c.size - 1)),
        call_(c),
        share_(share),
        owners_(owners) {}

  void scatter(std::size_t chunk) {
    chunk_ = chunk;
    for (int distance = 1; distance < call_.size; ++distance) {
      fold.send(call_.ahead(distance), share_of(call_.args.in, call_.ahead(distance)));
    }
    fold.receive(share_of(call_.args.in, call_.rank), folded().data());
  }

  void gather() {
    for (int distance = 1; distance < call_.size; ++distance) {
      const int to = call_.ahead(distance);
      const int from = call_.ahead(-distance);
      if (call_.args.uses_output(to) && !folded().empty()) {
        call_.send(gathering_.at(2 * distance - 2), to, folded());
      }
      if (call_.args.uses_output(call_.rank) && !share_of(call_.args.out, from).empty()) {
        call_.receive(gathering_.at(2 * distance - 1), from, share_of(call_.args.out, from));
      }
    }
  }

  std::span<const mesh::request> gathered() const noexcept { return gathering_; }

  /// Where this rank's share of the result goes.
  std::span<std::byte> folded() const noexcept {
    if (result_.empty()) return share_of(call_.args.out, call_.rank);
    return result_.first(share_of(call_.args.in, call_.rank).size());
  }

  fold_step fold;

 private:
  template <class Byte>
  std::span<Byte> share_of(const detail::buffer<Byte>& whole, int rank) const noexcept {
    if (rank >= owners_) return {};
    const std::size_t index =
        chunk_ * static_cast<std::size_t>(owners_) + static_cast<std::size_t>(rank);
    return part(std::span(whole.data, whole.bytes()), index * share_, share_);
  }

  core::pooled_array<std::byte> result_;  // Holds the folded share if this rank has no output.
  request_array gathering_;
  call& call_;
  std::size_t share_;
  int owners_;
  std::size_t chunk_ = 0;
};

task reduce_one_segment(call& c, std::size_t total) {
  fold_step step(c, c.args.uses_output(c.rank) ? total : 0);
  post_segment(c, step, 0, total);
  co_await c.wait(step.requests());
  step.finish();
}

task reduce_segments(call& c, std::size_t total) {
  const std::size_t segment = segment_bytes(c.size);
  const std::size_t capacity = c.args.uses_output(c.rank) ? segment : 0;
  fold_step first(c, capacity);
  fold_step second(c, capacity);
  fold_step* current = &first;
  fold_step* next = &second;

  post_segment(c, *current, 0, segment);
  for (std::size_t offset = segment; offset < total; offset += segment) {
    post_segment(c, *next, offset, segment);
    co_await c.wait(current->requests());
    current->finish();
    std::swap(current, next);
  }
  co_await c.wait(current->requests());
  current->finish();
}

}  // namespace

task reduce_at_receivers(call& c) {
  const std::size_t total = input_for(c, c.args.peer).size();
  return total <= segment_bytes(c.size) ? reduce_one_segment(c, total) : reduce_segments(c, total);
}

task reduce_in_shares(call& c) {
  return reduce_in_shares(c, {.owners = c.size, .largest = segment_bytes(c.size)});
}

task reduce_in_shares(call& c, sharing terms) {
  // `lines` is each owner's part of the whole input, in cache lines.
  const auto ranks = static_cast<std::size_t>(terms.owners);
  const std::size_t lines = (c.args.in.bytes() + ranks * cache_line - 1) / (ranks * cache_line);
  const std::size_t share = std::clamp(lines * cache_line, cache_line, terms.largest);
  const std::size_t chunks = (lines * cache_line + share - 1) / share;
  share_round first(c, share, terms.owners);
  std::optional<share_round> second;
  share_round* current = &first;
  share_round* other = chunks > 1 ? &second.emplace(c, share, terms.owners) : &first;

  current->scatter(0);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    co_await c.wait(other->gathered());  // The next `scatter` reuses that round's memory.
    if (chunk + 1 < chunks) other->scatter(chunk + 1);
    co_await c.wait(current->fold.requests());
    current->fold.finish();
    if (terms.after_fold && !current->folded().empty())
      co_await terms.after_fold(current->folded());
    current->gather();
    std::swap(current, other);
  }
  co_await c.wait(other->gathered());
}

}  // namespace convene::cpu::direct
