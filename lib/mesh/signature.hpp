#pragma once

#include <cstdint>
#include <string>

#include <convene/detail/op_args.hpp>

namespace convene::mesh {

/// What the ranks of one operation must agree on. Every message carries it.
struct signature {
  /// The dtype of a rank that passed only `{}`. It agrees with any dtype on any device, except in
  /// `all_to_all_v`, where it counts as the host: only there can other ranks have GPU data to move.
  static constexpr std::uint8_t any_dtype = 0xFF;
  static constexpr std::uint8_t reproducible = 1;
  static constexpr std::uint8_t on_gpu = 2;
  /// A flag: the collective is the prologue of a composed operation, whose kind is in `op`. If it
  /// is a barrier, `count` is a key that the user has given.
  static constexpr std::uint8_t prologue = 4;

  std::uint64_t count = 0;
  std::uint32_t extra = 0;  ///< The root, or a digest of the counts of `all_gather_v`.
  detail::op_kind kind{};
  std::uint8_t type = any_dtype;
  std::uint8_t op = 0;
  std::uint8_t flags = 0;

  dtype element() const noexcept {
    return type == any_dtype ? dtype::uint8 : static_cast<dtype>(type);
  }

  friend bool operator==(const signature&, const signature&) = default;
};

inline bool agree(signature a, signature b) noexcept {
  if (a.type == signature::any_dtype || b.type == signature::any_dtype) {
    a.type = b.type;
    if (a.kind == detail::op_kind::all_to_all_v) return a == b;
    a.flags |= signature::on_gpu;
    b.flags |= signature::on_gpu;
  }
  return a == b;
}

/// For instance "reduce(sum) of 8 float32 with root 2".
std::string to_string(const signature& s);

/// `bytes` as a number of elements, for instance "3 float32".
std::string name_amount(const signature& s, std::uint64_t bytes);

}  // namespace convene::mesh
