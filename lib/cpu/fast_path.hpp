#pragma once

#include <vector>

#include <convene/detail/op_args.hpp>

#include "cpu/one_step.hpp"
#include "mesh/fast_path.hpp"
#include "mesh/protocol.hpp"

namespace convene::cpu {

/// Runs a small operation on one host with no `mesh::operation` and no matching: a send, a receive,
/// or a `one_step` collective.
///
/// It works only if nothing else happens before the peers' frames arrive. Otherwise its owner,
/// `comm::fast_slot`, begins the operation on the slow path with `sent_ahead` set.
class fast_path {
 public:
  explicit fast_path(mesh::protocol& protocol)
      : path_(protocol.peers), payloads_(static_cast<std::size_t>(protocol.size())) {}

  /// Does a whole send, or returns false if it cannot. Other operations may be in progress.
  bool send(mesh::context& ctx, const detail::op_args& args, const mesh::signature& sig) noexcept {
    return path_.send(ctx, sig, args.peer, args.opts.tag, {args.in.data, args.in.bytes()});
  }

  /// Begins a receive, or sends a collective's messages. Returns false, having sent nothing, if the
  /// call does not qualify. Requires that no other operation is in progress.
  bool start(mesh::context& ctx, const group_facts& group, const detail::op_args& args,
             const mesh::signature& sig);

  /// Looks for the peers' frames. If it returns `all_here`, it has written the output and finished.
  mesh::ring_status try_finish(mesh::context& ctx, const detail::op_args& args);

 private:
  mesh::fast_path path_;
  one_step algorithm_;
  std::vector<const std::byte*> payloads_;  // By rank.
};

}  // namespace convene::cpu
