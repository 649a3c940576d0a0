#pragma once

#include <convene/detail/op_args.hpp>

#include "cpu/group_facts.hpp"
#include "mesh/one_step.hpp"

namespace convene::cpu {

/// For a larger message, the copying costs more than doing without requests saves.
inline constexpr std::size_t max_one_step_message = std::size_t{8} << 10;

/// The algorithm of a small collective on one host whose messages have one size and go in one step.
/// It needs no coroutine, request or scratch. Its frames are those of `direct::exchange` and
/// `direct::reduce_at_receivers`, so each rank may choose for itself, and fall back on those.
class one_step final : public mesh::one_step_receive {
 public:
  /// Sets `collective`, or returns false if the call does not qualify. `args` must outlive its use.
  bool plan(const group_facts& group, const detail::op_args& args, const mesh::signature& sig,
            int rank) noexcept;

  /// Writes the output.
  void consume(std::span<const std::byte*> payloads) override;

 private:
  const detail::op_args* args_ = nullptr;
  int rank_ = 0;
};

}  // namespace convene::cpu
