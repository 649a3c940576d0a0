#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>

#include <convene/device.hpp>
#include <convene/duration.hpp>

namespace convene {

/// What a `device_queue` is to be ready for. NCCL connects at the first use of an algorithm or a
/// peer, which would block a turn's caller, so the queue does that first and refuses the rest.
struct queue_options {
  /// The largest buffer of a collective, the same on all ranks. Opening takes this much of the
  /// GPU's memory for a moment. Sends and receives may have any size.
  std::size_t max_bytes = std::size_t{64} << 20;

  /// The ranks that this one will send to or receive from. It is enough for one end to name the
  /// other. The call copies them.
  std::span<const int> peers = {};

  /// For opening. Unset, it is `config::timeout`.
  std::optional<saturating_duration> timeout = std::nullopt;
};

struct turn_options {
  /// From `take_turn` until the turn has run on every rank. Unset, it is `config::timeout`.
  std::optional<saturating_duration> timeout = std::nullopt;

  /// Where the turn's calls go. It must outlive the turn. Null is the legacy default stream.
  cuda_stream stream = nullptr;

  /// Compared across the ranks before anything is launched: a batch size, say, or a step's number.
  std::uint64_t key = 0;
};

// g++ 12 destroys an aggregate temporary of a co_await expression twice.
static_assert(std::is_trivially_destructible_v<queue_options>);
static_assert(std::is_trivially_destructible_v<turn_options>);

}  // namespace convene
