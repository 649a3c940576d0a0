#pragma once

#include <vector>

#include <convene/detail/request.hpp>

#include "cpu/algorithm.hpp"
#include "mesh/short_path.hpp"

namespace convene::cpu {

/// A small operation on one host, done without a coroutine, a transfer or any matching. It serves
/// a receive, and the collectives whose messages have one size and go in one step.
///
/// It is a bet that nothing else happens before the peers' frames are in. If anything does, the
/// caller begins the operation in the usual way, as one that was `sent_ahead`.
class short_step {
 public:
  explicit short_step(mesh::node& node)
      : path_(node), sources_(static_cast<std::size_t>(node.size())) {}

  /// Does a whole send, unless the call does not qualify. Other operations may be in progress.
  bool send(mesh::lane& l, const detail::request& args, const mesh::signature& sig) noexcept {
    return path_.send(l, sig, args.peer, args.opts.tag, {args.in.data, args.in.bytes()});
  }

  /// Sends the messages, unless the call does not qualify. No other operation is in progress.
  bool start(mesh::lane& l, const group_facts& group, const detail::request& args,
             const mesh::signature& sig);

  /// Completes the call if the outlook is `all_here`.
  mesh::outlook try_finish(mesh::lane& l, const detail::request& args);

 private:
  void deliver(const mesh::group& ranks, const detail::request& args) const;

  mesh::short_path path_;
  std::vector<const std::byte*> sources_;  // By rank.
  std::size_t size_ = 0;                   // Of each message.
};

}  // namespace convene::cpu
