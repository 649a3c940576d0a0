#pragma once

#include <vector>

#include "graph/edges.hpp"
#include "graph/schedule.hpp"

namespace convene::graphs {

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
  in_edge cancel_edge_;                   // On other ranks: the channel from the driver.
  std::vector<channel> cancel_channels_;  // On the driver: to the ranks that have a task.
  // On the driver: to the ranks with no task. Nothing is written, but they see the driver leave.
  std::vector<channel> unused_channels_;
};

}  // namespace convene::graphs
