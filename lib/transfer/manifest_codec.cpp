#include "transfer/manifest_codec.hpp"

#include <array>

#include "core/failure.hpp"
#include "transfer/access.hpp"

namespace convene::transfer {
namespace {

constexpr std::size_t fixed_entry_bytes = 4;  // The name's length, the dtype and the dimensions.

error malformed(std::string_view why) {
  return core::failure(errc::mismatch, "what the other rank has sent is malformed: {}", why);
}

}  // namespace

void raise_malformed(std::string_view why) { throw exception(malformed(why)); }

manifest_head manifest_head::of(const manifest& m, bool known) noexcept {
  const auto metadata = static_cast<std::uint32_t>(m.metadata().size());
  if (known) return {0, 0, metadata, as_before};
  return {static_cast<std::uint32_t>(m.size()),
          static_cast<std::uint32_t>(access::entries_bytes(m)), metadata, m.on_gpu() ? on_gpu : 0};
}

error manifest_head::check() const {
  if (tensors > manifest::max_tensors || entries_bytes > manifest::max_entries_bytes ||
      metadata_bytes > manifest::max_metadata_bytes) {
    return malformed("the manifest is past the limits");
  }
  const bool sound = flags == as_before ? entries_bytes == 0 : flags <= (tensors > 0 ? on_gpu : 0);
  if (sound && tensors <= entries_bytes / fixed_entry_bytes) return {};
  return malformed("the manifest's head contradicts itself");
}

void put(core::encoder& out, const manifest_head& head) {
  static_assert(std::has_unique_object_representations_v<manifest_head>);
  out.append({reinterpret_cast<const char*>(&head), sizeof head});
}

manifest_head get_head(core::decoder& in) noexcept {
  return {in.get<std::uint32_t>(), in.get<std::uint32_t>(), in.get<std::uint32_t>(),
          in.get<std::uint32_t>()};
}

std::size_t encoded_size(const manifest::entry& entry) noexcept {
  return fixed_entry_bytes + entry.name.size() + sizeof(std::uint64_t) * entry.shape.dimensions();
}

void put(core::encoder& out, const manifest::entry& entry) {
  out.put(static_cast<std::uint16_t>(entry.name.size())).append(entry.name);
  out.put(static_cast<std::uint8_t>(entry.dtype));
  out.put(static_cast<std::uint8_t>(entry.shape.dimensions()));
  for (const std::size_t extent : entry.shape) out.put(std::uint64_t{extent});
}

entry_reader::entry_reader(const manifest_head& head, std::string_view entries, manifest& result)
    : head_(head), in_(entries), result_(result) {
  if (head.tensors > 0) access::reserve(result, head.tensors);
}

bool entry_reader::read_next() {
  if (result_.size() == head_.tensors) {
    if (!in_.finished()) raise_malformed("the manifest goes on past its last tensor");
    return false;
  }
  manifest::entry entry;
  entry.name = in_.take(in_.get<std::uint16_t>());
  entry.dtype = static_cast<dtype>(in_.get<std::uint8_t>());
  const std::size_t dimensions = in_.get<std::uint8_t>();
  if (dimensions > shape::max_dimensions) raise_malformed("a tensor has too many dimensions");
  std::array<std::size_t, shape::max_dimensions> extents{};
  for (std::size_t d = 0; d < dimensions; ++d) extents[d] = in_.get<std::uint64_t>();
  if (!in_.ok()) raise_malformed("the manifest is cut short");
  if (size_of(entry.dtype) == 0) raise_malformed("a tensor has an unknown dtype");
  try {
    entry.shape = shape(std::span(extents).first(dimensions));
  } catch (const exception& e) {
    raise_malformed(e.what());
  }
  if (const error failure =
          access::append(result_, std::move(entry), head_.flags == manifest_head::on_gpu)) {
    raise_malformed(failure.message());
  }
  return true;
}

}  // namespace convene::transfer
