// Tensors travel in parcels, which every end works out alike: first the small ones, many to a
// parcel, and then the large ones, in parts.

#include "transfer/parcels.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "tensor/kernels.hpp"

namespace convene::transfer {
namespace {

// Enough parcels in flight to cover a grant's round trip.
constexpr std::size_t window = 8;
constexpr std::size_t progress_interval = std::size_t{1} << 20;

struct cutting {
  std::size_t small;         // Tensors below this size are packed,
  std::size_t pack_bytes;    // up to this many bytes
  std::size_t pack_tensors;  // and this many tensors.
  std::size_t part_bytes;
};

constexpr std::size_t kib = 1024;
constexpr cutting host_cutting{32 * kib, 256 * kib, 1024, 8 * kib* kib};
// NCCL takes a pack as one group of calls, with no copy.
constexpr cutting nccl_cutting{kib * kib, 16 * kib* kib, max_nccl_calls, 64 * kib* kib};
// The library cannot copy the device memory of a user's backend.
constexpr cutting foreign_cutting{0, 0, 0, 64 * kib* kib};

struct parcel {
  std::span<const tensor> range;  // A pack has the small ones of these.
  std::size_t members = 0;
  std::size_t bytes = 0;
  std::size_t offset = 0;  // Of a part.
};

class cutter {
 public:
  cutter(std::span<const tensor> tensors, const cutting& rules) noexcept
      : rules_(rules), unpacked_(tensors), uncut_(tensors) {}

  bool is_small(const tensor& t) const noexcept {
    return !t.empty() && t.size_bytes() < rules_.small;
  }

  /// It has no bytes after the last.
  parcel next() noexcept {
    const parcel pack = next_pack();
    return pack.bytes > 0 ? pack : next_part();
  }

 private:
  parcel next_pack() noexcept {
    while (!unpacked_.empty() && !is_small(unpacked_.front())) unpacked_ = unpacked_.subspan(1);
    parcel pack;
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

  parcel next_part() noexcept {
    while (!uncut_.empty() && (is_small(uncut_.front()) || cut_ == uncut_.front().size_bytes())) {
      uncut_ = uncut_.subspan(1);
      cut_ = 0;
    }
    if (uncut_.empty()) return {};
    const std::size_t bytes = std::min(uncut_.front().size_bytes() - cut_, rules_.part_bytes);
    return {uncut_.first(1), 1, bytes, std::exchange(cut_, cut_ + bytes)};
  }

  const cutting rules_;
  std::span<const tensor> unpacked_;
  std::span<const tensor> uncut_;
  std::size_t cut_ = 0;  // Of the first of those.
};

struct flight {
  parcel load;
  comm::step* step = nullptr;
  std::span<std::byte> staging;
};

bool is_staged(const parcel& p) noexcept {
  return p.members > 1 && p.range.front().device().is_host();
}

/// Copies a pack to its staging memory, or from it. Returns the effort.
std::size_t shuffle(const flight& f, const cutter& cuts, bool outward) noexcept {
  if (!is_staged(f.load)) return 0;
  std::byte* place = f.staging.data();
  for (const tensor& t : f.load.range) {
    if (!cuts.is_small(t)) continue;
    outward ? std::memcpy(place, t.data(), t.size_bytes())
            : std::memcpy(t.data(), place, t.size_bytes());
    place += t.size_bytes();
  }
  return f.load.bytes + 64 * f.load.members;
}

comm::step& launch(errand& e, const flight& f, const cutter& cuts, const route& way,
                   const clearance& ready, std::size_t total) {
  const tensor& first = f.load.range.front();
  const std::byte* data =
      is_staged(f.load) ? f.staging.data() : static_cast<std::byte*>(first.data()) + f.load.offset;
  std::vector<backends::preparation::piece> pieces;
  if (f.load.members > 1 && !is_staged(f.load)) {
    for (const tensor& t : f.load.range) {
      if (cuts.is_small(t)) pieces.push_back({t.data(), t.data(), t.size_bytes()});
    }
  }
  return start_moving(e, way.carrying(bytes_at(data, f.load.bytes, first.device()), e.opts), ready,
                      std::move(pieces),
                      {.past_cache = total > kernels::cached_bytes && !is_staged(f.load)});
}

}  // namespace

task move_elements(errand& e, std::span<const tensor> tensors, route way, const clearance& ready) {
  const bool on_host = tensors.empty() || tensors.front().device().is_host();
  const cutting& rules =
      on_host ? host_cutting : (e.host.gpu() != nullptr ? nccl_cutting : foreign_cutting);
  const bool outward = way.leaves(e.rank);
  std::size_t total = 0;
  for (const tensor& t : tensors) {
    total += t.size_bytes();
    co_await e.pace(sizeof t);
  }

  cutter cuts(tensors, rules);
  std::array<flight, window> flights;
  std::size_t launched = 0;
  std::size_t landed = 0;
  std::size_t reported = 0;
  for (std::size_t slot = 0; landed < total; slot = (slot + 1) % window) {
    flight& f = flights[slot];
    if (f.step != nullptr) {
      co_await finish(e, *std::exchange(f.step, nullptr));
      landed += f.load.bytes;
      if (!outward) co_await e.pace(shuffle(f, cuts, false));
      if (landed < total && landed - reported >= progress_interval)
        co_await report_progress(e, reported = landed, total);
    }
    if (launched == total) continue;
    f.load = cuts.next();
    if (is_staged(f.load) && f.staging.empty())
      f.staging = e.scratch(std::min(rules.pack_bytes, total - launched));
    launched += f.load.bytes;
    const std::size_t effort = outward ? shuffle(f, cuts, true) : 0;
    f.step = &launch(e, f, cuts, way, ready, total);
    e.has_sent_all = launched == total && way.kind == op_kind::send && !e.opts.progress;
    co_await e.pace(effort + 8 * effort_per_tensor);
  }
  co_await report_progress(e, total, total);
}

task copy_bytes(errand& e, void* to, const void* from, std::size_t size) {
  constexpr std::size_t slice = 256 * kib;
  for (std::size_t done = 0; done < size; done += slice) {
    const std::size_t now = std::min(slice, size - done);
    std::memmove(static_cast<std::byte*>(to) + done, static_cast<const std::byte*>(from) + done,
                 now);
    co_await e.pace(now);
  }
}

task report_progress(errand& e, std::size_t done, std::size_t total) {
  if (!e.opts.progress) co_return;
  const std::function<void()> call = [&] { e.opts.progress(done, total); };
  co_await e.outside("the progress hook", call);
}

}  // namespace convene::transfer
