#include "transfer/reshard_messages.hpp"

#include <fmt/format.h>

#include "transfer/access.hpp"
#include "transfer/manifest_codec.hpp"

namespace convene::transfer {
namespace {

void put_box(core::encoder& out, const box& b) {
  out.put(static_cast<std::uint8_t>(b.dimensions));
  for (std::size_t d = 0; d < b.dimensions; ++d)
    out.put(std::uint64_t{b.begin[d]}).put(std::uint64_t{b.end[d]});
}

box get_box(core::decoder& in) {
  box b;
  b.dimensions = in.get<std::uint8_t>();
  if (b.dimensions > shape::max_dimensions) raise_malformed("a box has too many dimensions");
  for (std::size_t d = 0, elements = 1; d < b.dimensions; ++d) {
    b.begin[d] = in.get<std::uint64_t>();
    b.end[d] = in.get<std::uint64_t>();
    if (b.begin[d] > b.end[d]) raise_malformed("a box ends before it begins");
    if (b.end[d] > shape::max_elements || __builtin_mul_overflow(elements, b.end[d], &elements) ||
        elements > shape::max_elements)
      raise_malformed("a box is beyond the largest tensor");
  }
  if (!in.ok()) raise_malformed("a box is cut short");
  return b;
}

}  // namespace

std::string to_text(const tensor_facts& facts) {
  return fmt::format("{} {} {}", to_string(facts.type), to_string(facts.global),
                     name_place(facts.on_gpu));
}

void put_announcement(core::encoder& out, const detail::shard& held) {
  out.put(static_cast<std::uint16_t>(held.name.size())).append(held.name);
  out.put(static_cast<std::uint8_t>(held.local.dtype()));
  out.put(static_cast<std::uint8_t>(held.local.device().is_cuda()));
  box whole = place_of(held);
  whole.begin = {};
  std::ranges::copy(held.global, whole.end.begin());
  put_box(out, whole);
  put_box(out, place_of(held));
}

announced_box get_announcement(core::decoder& in) {
  announced_box said;
  said.name = in.take(in.get<std::uint16_t>());
  said.facts.type = static_cast<dtype>(in.get<std::uint8_t>());
  said.facts.on_gpu = in.get<std::uint8_t>() != 0;
  const box whole = get_box(in);
  said.place = get_box(in);
  if (size_of(said.facts.type) == 0 || whole.begin != box().begin || !whole.contains(said.place))
    raise_malformed("a box does not fit its tensor");
  said.facts.global = whole.extents();
  return said;
}

void put_request(core::encoder& out, const held_box& part) {
  out.put(part.index);
  put_box(out, part.place);
}

held_box get_request(core::decoder& in, std::span<const detail::shard> held) {
  held_box part;
  part.index = in.get<std::uint32_t>();
  part.place = get_box(in);
  if (part.index >= held.size() || !place_of(held[part.index]).contains(part.place))
    raise_malformed("it asks for elements that this rank does not have");
  return part;
}

}  // namespace convene::transfer
