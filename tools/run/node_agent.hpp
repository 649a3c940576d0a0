#pragma once

#include <optional>

#include "core/descriptor.hpp"
#include "options.hpp"
#include "variables.hpp"

namespace convene::run {

/// A child process that keeps in touch with the other nodes. The liaisons are a group of their own,
/// which meets at the job's port before the ranks do. It is a process because the supervisor forks,
/// and so can have no threads.
class node_agent {
 public:
  /// First comes `part`, when all nodes have met; then any failures. It has printed their reasons.
  struct event {
    share part;
    int failure = 0;  ///< If not 0, the exit status that another node gives the job.
  };

  node_agent(const options& opts, const std::string& secret);

  /// Readable when there is news. -1 once every node has reported, or is lost.
  int source() const noexcept { return socket_.get(); }

  /// Does not wait.
  std::optional<event> take_event();

  /// Tells the other nodes how the job has ended here, unless that has been done.
  void report(int status);

 private:
  core::descriptor socket_;
  bool reported_ = false;
};

}  // namespace convene::run
