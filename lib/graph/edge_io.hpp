#pragma once

#include <vector>

#include "graph/edges.hpp"
#include "graph/schedule.hpp"

namespace convene::graphs {

/// Reads and writes this rank's edges, and the channels for cancellations.
class edge_io {
 public:
  edge_io(runner& owner, const schedule& share)
      : runner_(owner),
        schedule_(share),
        in_edges_(share.receives.size()),
        out_edges_(share.sends.size()) {}

  /// Opens its channels on `traffic`, and closes them.
  void open(const communicator& traffic);
  void close();

  /// Starts a read on each edge that has none, as far ahead as the executions in flight allow.
  void read_all();
  void stop_reading();

  /// Starts the next write on the edge of `schedule::sends[index]`, if its value is ready.
  void write(std::size_t index);

  /// On the driver. It only spares the other ranks some work, so nothing depends on its arrival.
  void announce_cancellation(std::uint64_t number, const error& cause);

 private:
  void read(std::size_t index);
  bool survives(in_edge& in, const error& failure);
  void on_read(std::size_t index, const error& failure, const bundle& value);
  void on_written(std::size_t index, const error& failure);
  void read_control();
  void on_control(const error& failure, const bundle& value);

  runner& runner_;
  const schedule& schedule_;
  std::vector<in_edge> in_edges_;
  std::vector<out_edge> out_edges_;
  intake recycling_ = recycling_intake();
  in_edge cancel_edge_;
  std::vector<channel> cancel_channels_;  // The driver's, to the ranks that have a part.
  // The driver's, to the other ranks. Nothing is written, but they learn when the driver leaves.
  std::vector<channel> unused_channels_;
};

}  // namespace convene::graphs
