// A peer's manifest. Reading it takes memory in proportion to its bytes, and one that is accepted
// keeps to the limits and encodes to the same bytes.

#include <fuzzer/FuzzedDataProvider.h>
#include <sanitizer/allocator_interface.h>

#include <algorithm>
#include <set>

#include "fuzz/require.hpp"
#include "transfer/manifest_codec.hpp"

namespace {

using namespace convene;
using test::require;
using transfer::manifest_head;

/// Random bytes seldom make a head that agrees with its entries.
std::string plausible_manifest(FuzzedDataProvider& input) {
  const auto below = [&](unsigned bound) { return input.ConsumeIntegral<std::uint8_t>() % bound; };
  manifest_head head{.metadata_bytes = below(256), .flags = below(32) == 31 ? below(4) : below(2)};
  const std::size_t damaged = below(8) == 7 ? input.ConsumeIntegral<std::uint16_t>() : SIZE_MAX;
  core::encoder entries;
  for (const unsigned tensors = below(16); head.tensors < tensors; ++head.tensors) {
    std::string name = below(32) == 31 ? std::string(manifest::max_name_bytes - 2, 'x') : "";
    name += below(16) == 15 ? input.ConsumeRandomLengthString(4) : std::to_string(head.tensors);
    entries.put(static_cast<std::uint16_t>(name.size())).append(name);
    entries.put(static_cast<std::uint8_t>(below(16) == 15 ? below(256) : below(8)));
    const unsigned dimensions = below(16) == 15 ? below(10) : below(3);
    entries.put(static_cast<std::uint8_t>(dimensions));
    for (unsigned d = 0; d < dimensions; ++d) {
      const std::uint64_t power = std::uint64_t{1} << (below(16) == 15 ? below(64) : below(8));
      entries.put(power - below(2));
    }
  }
  head.entries_bytes = static_cast<std::uint32_t>(entries.bytes().size());
  core::encoder whole;
  put(whole, head);
  std::string bytes = whole.append(entries.bytes()).bytes();
  if (damaged != SIZE_MAX) bytes[damaged % bytes.size()] = static_cast<char>(below(256));
  return bytes;
}

void check_accepted(const manifest& m, manifest_head head, std::string_view bytes) {
  std::set<std::string_view> names;
  std::size_t total = 0;
  for (const manifest::entry& entry : m) {
    require(entry.name.size() <= manifest::max_name_bytes && names.insert(entry.name).second);
    require(&m.at(entry.name) == &entry);
    std::size_t size = std::ranges::count(entry.shape, 0U) > 0 ? 0 : size_of(entry.dtype);
    for (const std::size_t extent : entry.shape)
      require(!__builtin_mul_overflow(size, extent, &size));
    require(size_of(entry.dtype) > 0 && size == entry.size_bytes());
    require(!__builtin_add_overflow(total, size, &total));
  }
  require(total == m.size_bytes() && total <= manifest::max_data_bytes);

  manifest_head again = manifest_head::of(m, head.flags == manifest_head::as_before);
  again.metadata_bytes = head.metadata_bytes;
  core::encoder out;
  put(out, again);
  for (const manifest::entry& entry : m) transfer::put(out, entry);
  require(out.bytes() == bytes);
}

void read_manifest(std::string_view bytes) {
  core::decoder in(bytes);
  const manifest_head head = transfer::get_head(in);
  if (!in.ok() || head.check()) return;
  require(head.body_bytes() <= manifest::max_entries_bytes + manifest::max_metadata_bytes);
  const std::string_view entries = in.take(head.entries_bytes);
  if (!in.ok()) return;

  // The shortest entry has 4 bytes. The rest is for what libFuzzer's own thread may allocate.
  const std::size_t most = __sanitizer_get_current_allocated_bytes() + 64 * entries.size() + 65536;
  manifest m;
  try {
    for (transfer::entry_reader reader(head, entries, m); reader.read_next();) continue;
  } catch (const exception& e) {
    return require(e.error() == errc::mismatch &&
                   __sanitizer_get_current_allocated_bytes() <= most);
  }
  require(__sanitizer_get_current_allocated_bytes() <= most);
  check_accepted(m, head, bytes.substr(0, bytes.size() - in.remaining()));
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  read_manifest(input.ConsumeIntegral<std::uint8_t>() % 4 == 3
                    ? input.ConsumeRemainingBytesAsString()
                    : plausible_manifest(input));
  return 0;
}
