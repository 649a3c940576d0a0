#pragma once

// What the ranks of a `reshard` tell each other: the boxes that each holds, and the parts of them
// that each wants. The readers throw `exception` (`mismatch`) for bytes that are malformed.

#include <string_view>

#include <convene/reshard.hpp>

#include "core/codec.hpp"
#include "transfer/reshard_plan.hpp"

namespace convene::transfer {

/// What all ranks must say alike of a tensor.
struct tensor_facts {
  static tensor_facts of(const detail::shard& s) noexcept {
    return {s.local.dtype(), s.global, s.local.device().is_cuda()};
  }

  friend bool operator==(const tensor_facts&, const tensor_facts&) = default;

  dtype type{};
  shape global;
  bool on_gpu = false;
};

/// For instance "float32 [120, 50] on the host".
std::string to_text(const tensor_facts& facts);

inline box place_of(const detail::shard& s) noexcept { return {s.offset, s.local.shape()}; }

struct announced_box {
  std::string_view name;  ///< It points into the message.
  tensor_facts facts;
  box place;
};

void put_announcement(core::encoder& out, const detail::shard& held);
announced_box get_announcement(core::decoder& in);

/// A request is for a part of the box with that index among those that its recipient has `held`.
void put_request(core::encoder& out, const held_box& part);
held_box get_request(core::decoder& in, std::span<const detail::shard> held);

}  // namespace convene::transfer
