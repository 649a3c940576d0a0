#pragma once

#include "comm/comm_op.hpp"

namespace convene::comm {

/// `communicator::shrink`. The protocol runs the consensus, and narrows a new context to the
/// members that it agrees on. This class makes a communicator of that context.
class shrink_op final : public comm_op {
 public:
  explicit shrink_op(op_start&& start) noexcept : comm_op(std::move(start)) {}

  void start() { formed_ = &protocol.votes.begin_shrink(*this, *comm.ctx, engine.settings.quorum); }

 private:
  void fail(const error& cause, fail_mode /*mode*/) override { fail_in_protocol(cause); }

  void on_end() override {
    // A context that is still forming means that the call has failed. A later shrink may resume it.
    if (formed_->forming()) return protocol.votes.pause(*formed_);
    result_of<communicator>(call) = engine.comms.open_group(*formed_, comm.epoch + 1);
  }

  mesh::context* formed_ = nullptr;
};

}  // namespace convene::comm
