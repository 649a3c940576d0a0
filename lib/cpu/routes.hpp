#pragma once

#include <optional>
#include <span>

#include "cpu/call.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {

using kernels::slice_bytes;

/// Whether the input is equal pieces, one for each rank.
constexpr bool splits_input(detail::op_kind kind) noexcept {
  return has_trait(kind, detail::op_trait::scatters);
}

/// What one rank sends to a peer, and receives from it, in an operation that only moves data. An
/// empty span is still a message; `nullopt` is none.
struct route {
  std::optional<std::span<const std::byte>> send;
  std::optional<std::span<std::byte>> receive;
};

/// The routes of a call, by rank. This rank's own route describes its local copy.
class routes : public core::pooled_array<route> {
 public:
  explicit routes(call& c);

  const route& of(int peer) const noexcept { return (*this)[static_cast<std::size_t>(peer)]; }
};

/// Copies this rank's own piece from its input to its output, if it has one that is not in place. A
/// short copy is done before this returns; the task does a longer one in slices.
task copy_own(call& c, const routes& all);

}  // namespace convene::cpu
