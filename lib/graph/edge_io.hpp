#pragma once

// An edge is a channel with one reader, which carries one bundle for each execution: the node's
// tensor, or a marker that says why there is none. The driver also has a channel to every other
// rank, for markers of the executions that it has cancelled.

#include <vector>

#include <asio/cancellation_signal.hpp>

#include <convene/channel.hpp>

#include "graph/execution_table.hpp"

namespace convene::graphs {

/// Either end of an edge, which has one operation at a time.
struct edge_end {
  channel chan;
  std::uint64_t next = 0;  ///< The execution whose value is next.
  bool busy = false;       ///< A read or a write is in progress.
};

struct in_edge : edge_end {
  asio::cancellation_signal stop;
  bool has_failed = false;  ///< The last read failed: see `edge_io::survives`.
  bool was_large = false;   ///< The last tensor was large, so the next probably is too.
  bool stopped = false;     ///< This rank has cancelled the read.
};

struct out_edge : edge_end {
  bundle pack(tensor&& value);

  fault pending_marker;  ///< If set, an error marker is sent instead of the next tensor.
  input_use input;
  manifest last;  ///< The last tensor's manifest, since comparing one is cheaper than making one.
};

/// The part of a `runner` that reads and writes this rank's edges and its cancellation channels.
class edge_io {
 public:
  edge_io(runner& owner, const schedule& share)
      : runner_(owner),
        schedule_(share),
        in_edges_(share.receives.size()),
        out_edges_(share.sends.size()) {}

  /// Opens all the channels, on the lane `traffic`.
  void open(const communicator& traffic);
  void close();

  /// Starts a read on each edge that has none, as far ahead as the executions in flight allow.
  void read_all();

  /// Cancels the reads in progress, when this rank stops serving.
  void stop_reading();

  /// Starts the next write on the edge of `schedule::sends[index]`, if its value is ready.
  void write(std::size_t index);

  /// On the driver: tells the ranks to skip an execution's tasks. Nothing depends on its arrival.
  void announce_cancellation(std::uint64_t number, const error& cause);

 private:
  /// An intake that reuses the memory of large host tensors. It is slower for small ones.
  static intake recycling_intake();

  void read(std::size_t index);
  bool survives(in_edge& in, const error& failure);
  void on_read(std::size_t index, const error& failure, const bundle& value);
  void on_written(std::size_t index, const error& failure);
  void read_cancellation();
  void on_cancellation(const error& failure, const bundle& value);

  runner& runner_;
  const schedule& schedule_;
  std::vector<in_edge> in_edges_;
  std::vector<out_edge> out_edges_;
  intake recycling_ = recycling_intake();
  in_edge cancel_edge_;                   // On other ranks: the channel from the driver.
  std::vector<channel> cancel_channels_;  // On the driver: to the ranks that have a task.
  // On the driver: to the ranks with no task. Nothing is written, but they see the driver leave.
  std::vector<channel> unused_channels_;
};

}  // namespace convene::graphs
