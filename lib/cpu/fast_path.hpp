#pragma once

#include <vector>

#include <convene/detail/op_args.hpp>

#include "cpu/algorithm.hpp"
#include "mesh/fast_path.hpp"
#include "mesh/protocol.hpp"

namespace convene::cpu {

/// A small operation on one host, done without a coroutine, a request or any matching. It serves a
/// receive, and the collectives whose messages have one size and go in one step.
///
/// It is a bet that nothing else happens before the peers' frames are in. If anything does, the
/// caller begins the operation in the usual way, as one that was `sent_ahead`.
class fast_path {
 public:
  explicit fast_path(mesh::protocol& protocol)
      : path_(protocol.peers), sources_(static_cast<std::size_t>(protocol.size())) {}

  /// Does a whole send, unless the call does not qualify. Other operations may be in progress.
  bool send(mesh::context& ctx, const detail::op_args& args, const mesh::signature& sig) noexcept {
    return path_.send(ctx, sig, args.peer, args.opts.tag, {args.in.data, args.in.bytes()});
  }

  /// Sends the messages, unless the call does not qualify. No other operation is in progress.
  bool start(mesh::context& ctx, const group_facts& group, const detail::op_args& args,
             const mesh::signature& sig);

  /// Completes the call if the status that it returns is `all_here`.
  mesh::ring_status try_finish(mesh::context& ctx, const detail::op_args& args);

 private:
  void deliver(const mesh::group& ranks, const detail::op_args& args) const;

  mesh::fast_path path_;
  std::vector<const std::byte*> sources_;  // By rank.
  std::size_t size_ = 0;                   // Of each message.
};

}  // namespace convene::cpu
