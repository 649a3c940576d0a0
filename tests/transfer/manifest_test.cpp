#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "transfer/manifest_codec.hpp"

namespace convene::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using transfer::manifest_head;

std::string entry_bytes(std::string_view name, const std::vector<std::uint64_t>& extents = {},
                        dtype type = dtype::float64) {
  core::encoder out;
  out.put(static_cast<std::uint16_t>(name.size())).append(name);
  out.put(static_cast<std::uint8_t>(type));
  out.put(static_cast<std::uint8_t>(extents.size()));
  for (const std::uint64_t extent : extents) out.put(extent);
  return out.bytes();
}

error fault_in(std::uint32_t tensors, std::string_view entries) {
  const manifest_head head{tensors, static_cast<std::uint32_t>(entries.size())};
  if (error fault = head.check()) return fault;
  manifest result;
  try {
    for (transfer::entry_reader reader(head, entries, result); reader.read_next();) continue;
  } catch (const exception& e) {
    return e.error();
  }
  return {};
}

/// `complaint` is empty if there should be no fault.
void check_fault(const error& fault, const std::string& complaint) {
  CAPTURE(complaint);
  CHECK((complaint.empty() ? !fault : fault == errc::mismatch));
  CHECK_THAT(std::string(fault.message()), ContainsSubstring(complaint));
}

TEST_CASE("a manifest's head must keep to the limits, and agree with itself") {
  constexpr auto tensors = static_cast<std::uint32_t>(manifest::max_tensors);
  constexpr auto entries = static_cast<std::uint32_t>(manifest::max_entries_bytes);
  constexpr auto metadata = static_cast<std::uint32_t>(manifest::max_metadata_bytes);
  const std::vector<std::pair<manifest_head, std::string>> heads{
      {{}, ""},
      {{tensors, entries, metadata, manifest_head::on_gpu}, ""},
      {{0, 0, metadata, manifest_head::as_before}, ""},
      {{tensors + 1, entries}, "past the limits"},
      {{tensors, entries + 1}, "past the limits"},
      {{0, 0, metadata + 1}, "past the limits"},
      {{2, 7}, "contradicts"},
      {{0, 0, 0, manifest_head::on_gpu}, "contradicts"},
      {{1, 0, 0, manifest_head::as_before}, "contradicts"},
      {{1, 4, 0, manifest_head::as_before}, "contradicts"},
      {{1, 4, 0, 3}, "contradicts"},
  };
  for (const auto& [head, complaint] : heads) {
    CAPTURE(head.tensors, head.entries_bytes, head.metadata_bytes, head.flags);
    check_fault(head.check(), complaint);
  }
}

TEST_CASE("malformed entries of a manifest are a mismatch that says why") {
  constexpr std::uint64_t half = manifest::max_data_bytes / 2 / size_of(dtype::float64);
  const std::string all_data = entry_bytes("a", {half}) + entry_bytes("b", {half});
  const std::string longest(manifest::max_name_bytes, 'x');
  const std::vector<std::tuple<std::uint32_t, std::string, std::string>> manifests{
      {2, entry_bytes("") + entry_bytes(longest), ""},
      {1, entry_bytes(longest + 'x'), "bytes in a name"},
      {2, entry_bytes("a") + entry_bytes("a", {2}), "called \"a\" already"},
      {1, entry_bytes("a", {}, dtype{0xFF}), "unknown dtype"},
      {1, entry_bytes("a", std::vector<std::uint64_t>(8, 2)), ""},
      {1, entry_bytes("a", std::vector<std::uint64_t>(9, 2)), "too many dimensions"},
      {1, entry_bytes("a", {shape::max_elements}, dtype::uint8), ""},
      {1, entry_bytes("a", {shape::max_elements + 1}, dtype::uint8), "is more than"},
      {1, entry_bytes("a", {1ULL << 32U, 1ULL << 32U}), "is more than"},
      {1, entry_bytes("a", {0, UINT64_MAX}), "negative"},
      {1, entry_bytes("a", {shape::max_elements}, dtype::complex128), "bytes of elements"},
      {2, all_data, ""},
      {3, all_data + entry_bytes("c", {1}, dtype::uint8), "bytes of elements"},
      {2, entry_bytes("a", {2}), "cut short"},
      {1, entry_bytes("a") + 'x', "past its last tensor"},
      {0, entry_bytes("a"), "past its last tensor"},
  };
  for (const auto& [tensors, entries, complaint] : manifests)
    check_fault(fault_in(tensors, entries), complaint);
}

TEST_CASE("a manifest that is cut short anywhere is malformed") {
  const std::string whole = entry_bytes("weight", {2, 3}) + entry_bytes("bias", {3});
  REQUIRE_FALSE(fault_in(2, whole));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CAPTURE(size);
    check_fault(fault_in(2, whole.substr(0, size)), size < 8 ? "contradicts" : "cut short");
  }
}

}  // namespace
}  // namespace convene::test
