#pragma once

#include <optional>

#include "core/descriptor.hpp"
#include "options.hpp"
#include "variables.hpp"

namespace convene::run {

/// A child process that talks to the other nodes' agents. The agents are a group of their own,
/// which connects at the job's port before the ranks do. An agent is a process because the
/// supervisor forks, and so can have no threads.
class node_agent {
 public:
  /// A message from the agent to the supervisor. One gives `part`, when all nodes have connected.
  /// Any other is a failure, whose reason the agent has already printed.
  struct event {
    share part;
    int failure = 0;  ///< If not 0, the exit status that another node gives the job.
  };

  node_agent(const options& opts, const std::string& secret);

  /// A descriptor that is readable when there is an event; -1 once all nodes have reported or died.
  int source() const noexcept { return socket_.get(); }

  /// Returns the next event, without waiting for one.
  std::optional<event> take_event();

  /// Tells the other nodes this node's exit status. Only the first call has any effect.
  void report(int status);

 private:
  core::descriptor socket_;
  bool reported_ = false;
};

}  // namespace convene::run
