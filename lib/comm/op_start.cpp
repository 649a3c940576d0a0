#include "comm/op_start.hpp"

#include "comm/engine.hpp"

namespace convene::comm {

void op_start::complete(const error& failure) const {
  if (internal != nullptr) return internal->on_end(failure);
  if (failure) call.result = core::within(to_string(call.args.kind), failure);
  engine.calls.conclude(call);
}

void op_start::reject(const error& cause) const {
  const error failure = core::on_rank(comm.ranks->rank(), cause);
  if (is_collective(call.args.kind)) {
    mesh::operation placeholder;
    engine.protocol.operations.begin_collective(placeholder, *comm.ctx, {}, failure);
  }
  complete(failure);
}

}  // namespace convene::comm
