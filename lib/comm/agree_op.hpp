#pragma once

#include "comm/comm_op.hpp"

namespace convene::comm {

/// `communicator::agree`. The protocol runs the same consensus as for a shrink, in a context that
/// lasts only until this rank has the answer.
class agree_op final : public comm_op {
 public:
  explicit agree_op(op_start&& start) noexcept : comm_op(std::move(start)) {}

  void start() {
    votes_ = &protocol.votes.begin_agree(*this, *comm.ctx, engine.settings.quorum, call.args.flag);
  }

 private:
  void fail(const error& cause, fail_mode /*mode*/) override { fail_in_protocol(cause); }

  void on_end() override {
    if (failure) return protocol.votes.pause(*votes_);
    result_of<bool>(call) = protocol.votes.end_agree(*votes_);
  }

  mesh::context* votes_ = nullptr;
};

}  // namespace convene::comm
