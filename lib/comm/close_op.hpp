#pragma once

#include "comm/comm_op.hpp"

namespace convene::comm {

/// `communicator::close`. It waits until this rank has left the communicator and all its lanes, and
/// then in `linger` until the last frames have been delivered.
class close_op final : public comm_op, private linger::waiter {
 public:
  close_op(op_start&& start, std::shared_ptr<comm_state> closed) noexcept
      : comm_op(std::move(start)), closed_(std::move(closed)) {}

  void start() {
    if (!comm.self) {
      comm.release_id();
      engine.links.release_notices();
      return advance();
    }
    comm.closers.push_back(*this);
    engine.comms.close(comm);
  }

  /// Called by `start` or the `comm_tree`, once the communicator and its lanes have been left.
  void advance() override { engine.linger.await_delivery(*this, *comm.ranks, !comm.parent); }

  void fail(const error& cause, fail_mode /*mode*/) override {
    failure = cause;
    end();
  }

 private:
  void on_delivered() override { end(); }

  const std::shared_ptr<comm_state> closed_;  // Keeps `comm` alive after it leaves the tree.
};

}  // namespace convene::comm
