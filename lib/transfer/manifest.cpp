#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include <convene/manifest.hpp>

#include "core/failure.hpp"
#include "transfer/access.hpp"
#include "transfer/manifest_codec.hpp"

namespace convene {
namespace {

constexpr std::uint32_t vacant = ~std::uint32_t{0};

/// The slot of the hash table that holds the index of `name`, or the vacant slot where it belongs.
/// The probing ends because `table`, whose size is a power of two, is at most half full.
std::size_t slot_of(const std::vector<std::uint32_t>& table, const manifest::entry* entries,
                    std::string_view name) noexcept {
  for (std::size_t hash = std::hash<std::string_view>()(name);; ++hash) {
    const std::size_t slot = hash & (table.size() - 1);
    if (table[slot] == vacant || entries[table[slot]].name == name) return slot;
  }
}

}  // namespace

const manifest::entry& manifest::at(std::size_t index) const {
  if (index < size()) return layout_->entries[index];
  core::raise(errc::invalid_argument, "at: there is no tensor {}, since there are {}", index,
              size());
}

const manifest::entry& manifest::at(std::string_view name) const {
  if (const auto index = find(name)) return at(*index);
  core::raise(errc::invalid_argument, "at: there is no tensor called {}", transfer::quote(name));
}

std::optional<std::size_t> manifest::find(std::string_view name) const noexcept {
  if (empty()) return std::nullopt;
  const std::uint32_t found = layout_->by_name[slot_of(layout_->by_name, begin(), name)];
  return found == vacant ? std::nullopt : std::optional<std::size_t>(found);
}

void detail::bundle_access::reserve(manifest& m, std::size_t tensors) {
  manifest::layout& layout = m.layout_.edit();
  layout.entries.reserve(tensors);
  std::vector<std::uint32_t> table(std::bit_ceil(2 * tensors), vacant);
  for (std::uint32_t i = 0; i < m.size(); ++i) table[slot_of(table, m.begin(), m.at(i).name)] = i;
  layout.by_name = std::move(table);
}

error detail::bundle_access::append(manifest& m, manifest::entry entry, bool on_gpu) {
  const auto past = [](std::size_t limit, std::string_view what) {
    return core::failure(errc::limit_exceeded, "a bundle may have only {} {}", limit, what);
  };
  if (entry.name.size() > manifest::max_name_bytes)
    return past(manifest::max_name_bytes, "bytes in a name");
  if (m.size() == manifest::max_tensors) return past(manifest::max_tensors, "tensors");
  const std::size_t encoded = transfer::encoded_size(entry);
  if (encoded > manifest::max_entries_bytes - entries_bytes(m))
    return past(manifest::max_entries_bytes, "bytes of names and shapes");
  if (entry.size_bytes() > manifest::max_data_bytes - m.size_bytes())
    return past(manifest::max_data_bytes, "bytes of elements");
  if (m.find(entry.name)) {
    return core::failure(errc::invalid_argument, "there is a tensor called {} already",
                         transfer::quote(entry.name));
  }
  if (!m.empty() && on_gpu != m.on_gpu()) {
    return core::failure(errc::invalid_argument, "{} is {}, but the other tensors are {}",
                         transfer::quote(entry.name), transfer::name_place(on_gpu),
                         transfer::name_place(!on_gpu));
  }

  if (2 * m.size() == m.layout_->by_name.size()) reserve(m, std::max<std::size_t>(2 * m.size(), 1));
  manifest::layout& layout = m.layout_.edit();
  const auto& added = layout.entries.emplace_back(std::move(entry));
  layout.by_name[slot_of(layout.by_name, m.begin(), added.name)] =
      static_cast<std::uint32_t>(m.size() - 1);
  layout.entries_bytes += encoded;
  layout.data_bytes += added.size_bytes();
  layout.on_gpu = on_gpu;
  return {};
}

std::string transfer::quote(std::string_view name) {
  constexpr std::size_t longest = 200;
  return fmt::format("{:?}{}", name.substr(0, longest), name.size() > longest ? "..." : "");
}

std::string transfer::describe(const manifest::entry& entry) {
  return fmt::format("{} as {} {}", quote(entry.name), to_string(entry.dtype),
                     to_string(entry.shape));
}

}  // namespace convene
