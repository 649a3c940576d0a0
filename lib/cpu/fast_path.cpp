#include "cpu/fast_path.hpp"

#include <cstring>

namespace convene::cpu {

bool fast_path::start(mesh::context& ctx, const group_facts& group, const detail::op_args& args,
                      const mesh::signature& sig) {
  if (args.kind == detail::op_kind::recv) {
    return args.out.bytes() <= max_one_step_message &&
           path_.begin_receive(ctx, sig, args.peer, args.opts.tag, args.out.bytes());
  }
  return is_collective(args.kind) && algorithm_.plan(group, args, sig, ctx.ranks->rank()) &&
         path_.begin_collective(ctx, algorithm_.collective);
}

mesh::ring_status fast_path::try_finish(mesh::context& ctx, const detail::op_args& args) {
  const auto status = path_.peek(payloads_);
  if (status != mesh::ring_status::all_here) return status;
  if (args.kind != detail::op_kind::recv) {
    algorithm_.consume(std::span(payloads_).first(static_cast<std::size_t>(ctx.ranks->size())));
  } else if (args.out.count > 0) {
    std::memcpy(args.out.data, payloads_[static_cast<std::size_t>(args.peer)], args.out.bytes());
  }
  path_.finish(ctx);
  return status;
}

}  // namespace convene::cpu
