// Tensors travel in chunks, one sub-operation each. Every rank computes the same chunks from the
// sizes: first *packs* of many small tensors, and then the large tensors, cut into *parts*.

#include "transfer/chunks.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "tensor/kernels.hpp"
#include "transfer/access.hpp"

namespace convene::transfer {
namespace {

// Enough chunks in flight to cover the round trip from RTS to CTS.
constexpr std::size_t window = 8;
constexpr std::size_t progress_interval = std::size_t{1} << 20;

struct chunk_limits {
  std::size_t small;         // Tensors below this size are packed.
  std::size_t pack_bytes;    // The most bytes in a pack.
  std::size_t pack_tensors;  // The most tensors in a pack.
  std::size_t part_bytes;    // The most bytes in a part.
};

constexpr std::size_t kib = 1024;
constexpr chunk_limits host_chunks{32 * kib, 256 * kib, 1024, 8 * kib* kib};
// NCCL takes a pack as one group of calls, with no copy.
constexpr chunk_limits nccl_chunks{kib * kib, 16 * kib* kib, max_nccl_calls, 64 * kib* kib};
// Device tensors for a user's backend are never packed, since the library cannot copy them.
constexpr chunk_limits foreign_chunks{0, 0, 0, 64 * kib* kib};

struct chunk {
  std::span<const tensor> range;  // A part's tensor, or a run whose small tensors form a pack.
  std::size_t members = 0;        // How many tensors of `range` are in the chunk.
  std::size_t bytes = 0;
  std::size_t offset = 0;  // Where a part begins in its tensor.
};

class chunker {
 public:
  chunker(const detail::buffer_list& buffers, const chunk_limits& rules) noexcept
      : buffers_(buffers), rules_(rules), unpacked_(buffers.tensors()), unsplit_(unpacked_) {}

  /// `t` is in the range of a chunk.
  const kernels::layout* layout_of(const tensor& t) const noexcept {
    return buffers_.layout(static_cast<std::size_t>(&t - buffers_.tensors().data()));
  }

  bool is_small(const tensor& t) const noexcept {
    return !t.empty() && t.size_bytes() < rules_.small;
  }

  /// Returns a chunk of 0 bytes when none is left.
  chunk next() noexcept {
    const chunk pack = next_pack();
    return pack.bytes > 0 ? pack : next_part();
  }

 private:
  chunk next_pack() noexcept {
    while (!unpacked_.empty() && !is_small(unpacked_.front())) unpacked_ = unpacked_.subspan(1);
    chunk pack;
    std::size_t end = 0;
    for (; end < unpacked_.size() && pack.members < rules_.pack_tensors; ++end) {
      if (!is_small(unpacked_[end])) continue;
      if (pack.bytes + unpacked_[end].size_bytes() > rules_.pack_bytes) break;
      pack.bytes += unpacked_[end].size_bytes();
      ++pack.members;
    }
    pack.range = unpacked_.first(end);
    unpacked_ = unpacked_.subspan(end);
    return pack;
  }

  chunk next_part() noexcept {
    while (!unsplit_.empty() &&
           (is_small(unsplit_.front()) || offset_ == unsplit_.front().size_bytes())) {
      unsplit_ = unsplit_.subspan(1);
      offset_ = 0;
    }
    if (unsplit_.empty()) return {};
    const std::size_t bytes = std::min(unsplit_.front().size_bytes() - offset_, rules_.part_bytes);
    return {unsplit_.first(1), 1, bytes, std::exchange(offset_, offset_ + bytes)};
  }

  const detail::buffer_list& buffers_;
  const chunk_limits rules_;
  std::span<const tensor> unpacked_;
  std::span<const tensor> unsplit_;
  std::size_t offset_ = 0;  // Into the first of `unsplit_`.
};

struct window_slot {
  chunk data;
  comm::sub_op* sub = nullptr;
  std::span<std::byte> staging;
};

/// Whether the chunk is copied through staging memory, as a pack of several host tensors is.
bool is_staged(const chunk& c) noexcept {
  return c.members > 1 && c.range.front().device().is_host();
}

/// Copies a pack to its staging memory, or from it. Returns the cost, for `yield_if_due`.
std::size_t pack_or_unpack(const window_slot& entry, const chunker& chunks, bool outward) noexcept {
  if (!is_staged(entry.data)) return 0;
  std::byte* place = entry.staging.data();
  for (const tensor& t : entry.data.range) {
    if (!chunks.is_small(t)) continue;
    const kernels::buffer_cursor member(t.data(), chunks.layout_of(t), t.size_bytes());
    outward ? member.pack(place, t.size_bytes()) : member.unpack({place, t.size_bytes()});
    place += t.size_bytes();
  }
  return entry.data.bytes + 64 * entry.data.members;
}

comm::sub_op& launch(composed_op& op, const window_slot& entry, const chunker& chunks,
                     const route& way, const readiness& ready, std::size_t total) {
  const tensor& first = entry.data.range.front();
  const kernels::layout* const layout = entry.data.members == 1 ? chunks.layout_of(first) : nullptr;
  const std::byte* data = is_staged(entry.data) ? entry.staging.data()
                                                : static_cast<std::byte*>(first.data()) +
                                                      (layout != nullptr ? 0 : entry.data.offset);
  std::vector<comm::piece> pieces;
  if (entry.data.members > 1 && !is_staged(entry.data)) {
    for (const tensor& t : entry.data.range) {
      if (chunks.is_small(t))
        pieces.push_back({t.data(), t.data(), t.size_bytes(), chunks.layout_of(t)});
    }
  }
  detail::op_args args = way.carrying(bytes_at(data, entry.data.bytes, first.device()), op.opts);
  if (way.is_on_lane) args.opts.tag = 0;  // A collective's ranks need not agree on their tags.
  borrow_layout(args, layout, entry.data.offset);
  return start_moving(op, std::move(args), ready, std::move(pieces),
                      {.on_lane = way.is_on_lane,
                       .bypass_cache = total > kernels::cached_bytes && !is_staged(entry.data)});
}

}  // namespace

task move_elements(composed_op& op, const detail::buffer_list& buffers, route way,
                   const readiness& ready) {
  const std::span<const tensor> tensors = buffers.tensors();
  const bool on_host = tensors.empty() || tensors.front().device().is_host();
  const chunk_limits& rules =
      on_host ? host_chunks : (op.engine.offloader.has_gpu() ? nccl_chunks : foreign_chunks);
  const bool outward = way.leaves(op.rank);
  std::size_t total = 0;
  for (const tensor& t : tensors) {
    total += t.size_bytes();
    co_await op.yield_if_due(sizeof t);
  }

  chunker chunks(buffers, rules);
  std::array<window_slot, window> slots;
  std::size_t launched = 0;
  std::size_t finished = 0;
  std::size_t reported = 0;
  for (std::size_t slot = 0; finished < total; slot = (slot + 1) % window) {
    window_slot& entry = slots[slot];
    if (entry.sub != nullptr) {
      co_await finish(op, *std::exchange(entry.sub, nullptr));
      finished += entry.data.bytes;
      if (!outward) co_await op.yield_if_due(pack_or_unpack(entry, chunks, false));
      if (finished < total && finished - reported >= progress_interval)
        co_await report_progress(op, reported = finished, total);
    }
    if (launched == total) continue;
    entry.data = chunks.next();
    if (is_staged(entry.data) && entry.staging.empty())
      entry.staging = op.scratch(std::min(rules.pack_bytes, total - launched));
    launched += entry.data.bytes;
    const std::size_t cost = outward ? pack_or_unpack(entry, chunks, true) : 0;
    entry.sub = &launch(op, entry, chunks, way, ready, total);
    // With a progress hook the receiver waits for a confirmation, so it cannot succeed yet.
    op.has_sent_all =
        launched == total && way.kind == op_kind::send && !way.is_on_lane && !op.opts.progress;
    co_await op.yield_if_due(cost + 8 * cost_per_tensor);
  }
  co_await report_progress(op, total, total);
}

task copy_elements(composed_op& op, kernels::buffer_cursor to, kernels::buffer_cursor from) {
  if (to.is_contiguous() && to.data() == from.data()) co_return;
  const std::size_t step = std::min(to.step_bytes(), from.step_bytes());
  while (from.remaining() > 0) {
    const std::size_t size = std::min(step, from.remaining());
    from.copy_to(to, size);
    from.advance(size);
    to.advance(size);
    co_await op.yield_if_due(size * (kernels::slice_bytes / step));
  }
}

task report_progress(composed_op& op, std::size_t done, std::size_t total) {
  if (!op.opts.progress) co_return;
  const std::function<void()> call = [&] { op.opts.progress(done, total); };
  co_await op.upcall("the progress hook", call);
}

}  // namespace convene::transfer
