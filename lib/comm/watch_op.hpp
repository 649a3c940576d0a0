#pragma once

#include "comm/comm_op.hpp"

namespace convene::comm {

/// `communicator::failed`. It succeeds when the communicator breaks, and yields the cause.
class watch_op final : public comm_op {
 public:
  explicit watch_op(op_start&& start) noexcept : comm_op(std::move(start)) {}

  void start() {
    if (comm.ctx == nullptr) {
      failure = comm.has_been_closed();
      return end();
    }
    comm.watchers.push_back(*this);
    protocol.operations.begin_watch(*this, *comm.ctx);
  }

 private:
  void fail(const error& cause, fail_mode /*mode*/) override { fail_in_protocol(cause); }

  void on_end() override {
    if (!failure) result_of<error>(call) = comm.ctx->why_watches_end();
  }
};

}  // namespace convene::comm
