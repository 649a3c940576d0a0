#pragma once

#include "comm/data_op.hpp"

namespace convene::comm {

/// A send or a receive over the mesh. The protocol finishes it.
class p2p_op final : public data_op {
 public:
  p2p_op(op_start&& start, const data_path& path) noexcept : data_op(std::move(start), path) {}

  void start(const mesh::signature& signature) {
    begin_point_to_point(signature);
    const detail::op_args& args = call.args;
    if (kind() == detail::op_kind::send) {
      protocol.sends.send_from(
          *this, own, args.peer,
          {args.in.data, args.extras->layouts.in, args.in.bytes(), args.extras->layouts.skipped});
    } else {
      protocol.matching.receive_into(*this, own, args.peer,
                                     {args.out.data, args.extras->layouts.out, args.out.bytes(),
                                      args.extras->layouts.skipped});
    }
  }
};

}  // namespace convene::comm
