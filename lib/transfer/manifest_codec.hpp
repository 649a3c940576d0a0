#pragma once

// A manifest's wire format: a `manifest_head`, its entries, and its metadata. An entry is a u16
// length and the name, a u8 dtype, a u8 number of dimensions, and a u64 for each.

#include <cstdint>
#include <string_view>

#include <convene/manifest.hpp>

#include "core/codec.hpp"

namespace convene::transfer {

struct manifest_head {
  // The values of `flags`.
  static constexpr std::uint32_t on_gpu = 1;
  static constexpr std::uint32_t as_before = 2;  ///< No entries follow: the receiver has them.

  /// `known` means that the receiver has the entries already, so only the metadata follows.
  static manifest_head of(const manifest& m, bool known) noexcept;

  /// The size of the *body*: the entries and the metadata, which follow the head.
  std::size_t body_bytes() const noexcept { return std::size_t{entries_bytes} + metadata_bytes; }

  /// Returns an error if the head is inconsistent or past the limits. Call it before allocating.
  error check() const;

  std::uint32_t tensors = 0;
  std::uint32_t entries_bytes = 0;
  std::uint32_t metadata_bytes = 0;
  std::uint32_t flags = 0;
};

void put(core::encoder& out, const manifest_head& head);
manifest_head get_head(core::decoder& in) noexcept;

std::size_t encoded_size(const manifest::entry& entry) noexcept;
void put(core::encoder& out, const manifest::entry& entry);

/// Decodes and validates a peer's entries one at a time, so that the caller can yield in between.
class entry_reader {
 public:
  /// `head` must have passed its `check`, and `result` must be empty.
  entry_reader(const manifest_head& head, std::string_view entries, manifest& result);

  /// Appends an entry, or returns false at the end. Throws `exception` (`mismatch`) if malformed.
  bool read_next();

 private:
  const manifest_head head_;
  core::decoder in_;
  manifest& result_;
};

/// Throws `exception` (`mismatch`) for a peer's message that breaks the protocol.
[[noreturn]] void raise_malformed(std::string_view why);

}  // namespace convene::transfer
