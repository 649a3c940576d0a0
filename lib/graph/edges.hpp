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

/// Why an execution lacks a node.
struct fault {
  explicit operator bool() const noexcept { return static_cast<bool>(cause); }

  /// Keeps the fault of the earlier step, since the other may be only its consequence.
  void merge(const fault& other) noexcept {
    if (other && (!cause || other.step < step)) *this = other;
  }

  error cause;
  std::uint64_t step = 0;
};

/// A write can fail although its reader has the value, so a marker says which execution it is for.
struct error_marker {
  /// Empty if it is malformed.
  static std::optional<error_marker> read(const bundle& value);
  bundle pack() const;

  std::uint64_t execution = 0;
  fault why;
};

inline constexpr std::uint64_t cancel_channel = 0;
constexpr std::uint64_t channel_of(std::size_t number) noexcept { return number + 1; }

/// Has large host tensors reuse each other's memory, but is slower for small ones.
intake recycling_intake();

/// Either end of an edge, which has one operation at a time.
struct edge_end {
  channel chan;
  std::uint64_t next = 0;  ///< The execution whose value is next.
  bool busy = false;
};

struct in_edge : edge_end {
  asio::cancellation_signal stop;
  bool has_failed = false;  ///< The last read failed, so an error marker is due.
  bool was_large = false;   ///< The last tensor was large, so the next probably is too.
  bool stopped = false;     ///< This rank has cancelled the read.
};

struct out_edge : edge_end {
  bundle pack(tensor&& value);

  fault pending_marker;  ///< What goes instead of the next tensor.
  input_use input;
  manifest last;  ///< The last tensor's. Making a manifest costs more than comparing it.
};

}  // namespace convene::graphs
