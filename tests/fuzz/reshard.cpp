// The boxes that peers announce in a `reshard`, and their requests. Whatever is accepted gives a
// plan that covers the wanted box exactly once, or a gap that truly nobody has.

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>

#include "fuzz/require.hpp"
#include "transfer/reshard_messages.hpp"

namespace {

using namespace convene;
using test::require;
using transfer::box;
using transfer::held_box;

constexpr int ranks = 4;

/// A box of `global`. Its memory is never touched.
detail::shard pick_shard(FuzzedDataProvider& input, const shape& global) {
  std::vector<std::size_t> offset;
  std::vector<std::size_t> extents;
  for (const std::size_t whole : global) {
    offset.push_back(input.ConsumeIntegralInRange<std::size_t>(0, whole));
    extents.push_back(whole - input.ConsumeIntegralInRange(offset.back(), whole));
  }
  return {"w", {nullptr, dtype::float32, shape(extents)}, true, global, shape(offset)};
}

/// Random bytes seldom make a message, so a true one gets a few of them.
std::string damaged(FuzzedDataProvider& input, std::string bytes) {
  while (!bytes.empty() && input.ConsumeIntegral<std::uint8_t>() % 8 == 7) {
    const auto at = input.ConsumeIntegralInRange<std::size_t>(0, bytes.size() - 1);
    bytes[at] = input.ConsumeIntegral<char>();
    if (input.ConsumeIntegral<std::uint8_t>() % 8 == 7) bytes.resize(at);
  }
  return bytes;
}

void check_plan(const std::vector<held_box>& all, const box& wanted, std::vector<held_box>& parts) {
  transfer::holdings held;
  for (const held_box& b : all) held.add(b);
  held.sort();
  const auto gap = transfer::reshard_planner(0, ranks).plan(held, wanted, 4, parts);
  std::size_t covered = 0;
  for (const held_box& part : parts) {
    require(wanted.contains(part.place) && all.at(part.index).place.contains(part.place));
    require(all.at(part.index).rank == part.rank);
    for (const held_box& other : parts)
      require(&other == &part || !intersection(part.place, other.place));
    covered += part.place.elements();
  }
  require((covered == wanted.elements()) == !gap);
  if (!gap) return;
  require(wanted.contains(*gap));
  for (const held_box& b : all) require(!intersection(*gap, b.place));
}

void run(FuzzedDataProvider& input) {
  std::vector<std::size_t> extents(input.ConsumeIntegralInRange<std::size_t>(0, 4));
  for (std::size_t& extent : extents) extent = input.ConsumeIntegral<std::uint8_t>();
  const shape global(extents);
  const detail::shard wanted = pick_shard(input, global);

  std::vector<detail::shard> true_boxes(input.ConsumeIntegralInRange<std::size_t>(0, 8));
  core::encoder announcements;
  for (detail::shard& s : true_boxes) {
    s = pick_shard(input, global);
    transfer::put_announcement(announcements, s);
  }
  const std::string bytes = damaged(input, announcements.bytes());
  std::vector<held_box> heard;
  for (core::decoder in(bytes); in.remaining() > 0;) {
    const transfer::announced_box said = transfer::get_announcement(in);
    if (said.facts != transfer::tensor_facts::of(wanted) || said.place.elements() == 0) continue;
    const auto index = static_cast<std::uint32_t>(heard.size());
    heard.push_back({said.place, static_cast<int>(index % ranks), index});
  }

  std::vector<held_box> parts;
  check_plan(heard, transfer::place_of(wanted), parts);
  core::encoder requests;
  for (const held_box& part : parts) transfer::put_request(requests, part);
  const std::string asked = damaged(input, requests.bytes());
  for (core::decoder in(asked); in.remaining() > 0;) {
    const held_box part = transfer::get_request(in, true_boxes);
    const detail::shard& source = true_boxes.at(part.index);
    const shape offset = part.place.offset_in(transfer::place_of(source));
    require(offset.dimensions() == global.dimensions());
    for (std::size_t d = 0; d < global.dimensions(); ++d)
      require(offset[d] + part.place.extent(d) <= source.local.shape()[d]);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  FuzzedDataProvider input(data, size);
  run(input);
  return 0;
} catch (const exception& e) {
  require(e.error() == errc::mismatch);
  return 0;
}
