#pragma once

// An edge is a channel with one reader, which carries one bundle for each execution: the node's
// tensor, or a marker that says why there is none. The driver also has a channel to every other
// rank, for markers of the executions that it has cancelled.

#include <cstdint>
#include <optional>

#include <asio/cancellation_signal.hpp>

#include <convene/channel.hpp>

#include "graph/call_op.hpp"

namespace convene::graphs {

/// Why a node has no value in an execution, and the index of the step at which that arose.
struct fault {
  explicit operator bool() const noexcept { return static_cast<bool>(cause); }

  /// Keeps the fault of the earlier step, since the other may be only its consequence.
  void merge(const fault& other) noexcept {
    if (other && (!cause || other.step < step)) *this = other;
  }

  error cause;
  std::uint64_t step = 0;
};

/// Sent in place of a tensor, as the metadata of an empty bundle. It names its execution because a
/// write can fail although the reader has got the tensor, and the reader must then ignore it.
struct error_marker {
  /// Returns nothing if `value` is malformed.
  static std::optional<error_marker> read(const bundle& value);
  bundle pack() const;

  std::uint64_t execution = 0;
  fault why;
};

// The ids of the channels: one for cancellations, and one for each node, by its number.
inline constexpr std::uint64_t cancel_channel = 0;
constexpr std::uint64_t channel_of(std::size_t number) noexcept { return number + 1; }

/// An intake that reuses the memory of large host tensors. It is slower for small ones.
intake recycling_intake();

/// Either end of an edge, which has one operation at a time.
struct edge_end {
  channel chan;
  std::uint64_t next = 0;  ///< The execution whose value is next.
  bool busy = false;       ///< A read or a write is in progress.
};

struct in_edge : edge_end {
  asio::cancellation_signal stop;
  bool has_failed = false;  ///< The last read failed, so an error marker is due.
  bool was_large = false;   ///< The last tensor was large, so the next probably is too.
  bool stopped = false;     ///< This rank has cancelled the read.
};

struct out_edge : edge_end {
  bundle pack(tensor&& value);

  fault pending_marker;  ///< If set, an error marker is sent instead of the next tensor.
  input_use input;
  manifest last;  ///< The last tensor's manifest, since comparing one is cheaper than making one.
};

}  // namespace convene::graphs
