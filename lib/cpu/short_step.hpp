#pragma once

#include <vector>

#include <convene/detail/request.hpp>

#include "cpu/algorithm.hpp"
#include "mesh/node.hpp"

namespace convene::cpu {

/// A small collective on one host, done without a coroutine, a transfer or any matching. It serves
/// those in which every rank gives every other the same amount in one step: `all_reduce`,
/// `reduce_scatter`, `all_gather`, `all_to_all` and `barrier`.
///
/// It is a bet that nothing else happens before the peers' messages are in. If anything does, the
/// caller begins the operation in the usual way, as one that was `sent_ahead`.
class short_step {
 public:
  explicit short_step(mesh::node& node) noexcept : node_(node) {}

  /// Sends the messages, unless the call does not qualify. No other operation is in progress.
  bool start(mesh::lane& l, const detail::request& args, const mesh::signature& sig,
             algorithm chosen);

  /// Completes the call if the outlook is `all_here`.
  mesh::node::outlook try_finish(mesh::lane& l, const detail::request& args);

 private:
  mesh::node& node_;
  std::vector<const std::byte*> sources_;
  mesh::signature sig_;
  std::size_t size_ = 0;
};

}  // namespace convene::cpu
