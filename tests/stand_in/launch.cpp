// The host's part of a group: connect what it needs, and put its kernel on the stream.

#include <algorithm>

#include "stand_in/communicator.hpp"

namespace stand_in {
namespace {

// What a rank posts to a peer, once each. The rest are the size classes of collectives.
enum connection : unsigned char { sending_side = 1, receiving_side = 2 };

unsigned char connection_for(const operation& each) {
  if (each.what == verb::send) return sending_side;
  if (each.what == verb::receive) return receiving_side;
  if (each.bytes() <= 4 << 10) return 4;
  return each.bytes() <= 256 << 10 ? 8 : 16;
}

unsigned counterpart(unsigned char ours) {
  return ours <= receiving_side ? unsigned{sending_side + receiving_side} - ours : ours;
}

// Posts every side before it waits for any, so the order within a group does not matter.
ncclResult_t connect_lazily(communicator& self, const std::vector<operation>& group) {
  ncclResult_t result = ncclInternalError;
  const wait_predicate go_on = self.host_wait_predicate(result);
  const auto move_byte = [&](int peer, bool sending, unsigned char& byte) {
    std::vector<transfer> one{{peer, channel::connects, sending, &byte, 1}};
    return self.links.exchange(one, go_on);
  };
  for (const bool posting : {true, false}) {
    for (const operation& each : group) {
      unsigned char ours = connection_for(each);
      for (int peer = 0; peer < self.size; ++peer) {
        if (peer == self.rank || (!each.is_collective() && peer != each.peer)) continue;
        auto& known = self.peer(peer);
        if (on_loop() && (known.posted & ours) == 0)
          violation(std::string(each.name) + " has to connect, and was called on the loop");
        if ((known.posted & ours) == 0 && !move_byte(peer, true, ours)) return result;
        known.posted |= ours;
        while (!posting && (known.received & counterpart(ours)) == 0) {
          unsigned char theirs = 0;
          if (!move_byte(peer, false, theirs)) return result;
          known.received |= theirs;
        }
      }
    }
  }
  return ncclSuccess;
}

std::vector<std::size_t> own_sizes(const std::vector<operation>& group, verb what, int rank) {
  std::vector<std::size_t> sizes;
  for (const operation& each : group)
    if (each.what == what && each.peer == rank) sizes.push_back(each.bytes());
  return sizes;
}

ncclResult_t prepare_launch(communicator& self, lock& held, const std::vector<operation>& group) {
  device& owner = self.owner;
  owner.jitter(held);
  const auto aborted = [&] { return self.abort_flag; };
  if (owner.launch_delay_us != 0)
    owner.changed.wait_for(held, std::chrono::microseconds(owner.launch_delay_us), aborted);
  while (owner.hold_launches != 0 && !aborted()) owner.changed.wait(held);
  if (aborted()) return ncclInternalError;
  if (own_sizes(group, verb::send, self.rank) != own_sizes(group, verb::receive, self.rank))
    return complain(ncclInvalidUsage, "a rank's sends to itself do not match its receives");
  if (owner.fail_launch != 0) return ncclSuccess;  // It fails next, without waiting for a peer.
  held.unlock();
  const ncclResult_t result = connect_lazily(self, group);
  held.lock();
  return result == ncclSuccess ? result : complain(result, "a peer did not connect");
}

/// The kernel follows the communicator's last one, and `after`.
void push_kernel(communicator& self, stream& on, const std::vector<operation>& group,
                 std::vector<mark> after) {
  after.push_back(self.last_kernel);
  self.last_kernel =
      on.push({[comm = self.shared_from_this(), group](lock& own) { comm->run_kernel(own, group); },
               std::move(after), true});
  ++self.unfinished;
  self.owner.most_queued = std::max(self.owner.most_queued, ++self.owner.queued_kernels);
}

void check_no_other_launch(const device& owner) {
  if (owner.launching != nullptr)
    violation("two launches are in progress at once on device " + std::to_string(owner.index));
}

void capture_kernel(communicator& self, stream& on, std::vector<operation> group) {
  for (operation& each : group) {
    if (each.on.get() != &on) violation("a capture of several streams is not imitated");
    each.on = nullptr;
  }
  ++self.graph_nodes;
  const std::shared_ptr<communicator> held_by_node(
      &self, [alive = self.shared_from_this()](communicator* same) {
        --same->graph_nodes;
        same->owner.changed.notify_all();
      });
  on.captured.emplace_back([held_by_node, group = std::move(group)](stream& replayed_on) {
    check_no_other_launch(held_by_node->owner);
    push_kernel(*held_by_node, replayed_on, group, {});
  });
}

ncclResult_t queue_kernel(communicator& self, lock& held, const std::vector<operation>& group) {
  device& owner = self.owner;
  if (owner.fail_launch != 0) return complain(injected(owner.fail_launch), "fail_launch is set");
  while (owner.context_lock != 0 || owner.queued_kernels >= owner.queue_depth)
    owner.changed.wait(held);
  if (self.abort_flag) return ncclInternalError;
  if (owner.sticky_error != 0) return complain(ncclUnhandledCudaError, "the device has failed");

  const std::shared_ptr<stream>& first = group.front().on;
  if (first->capturing) {
    capture_kernel(self, *first, group);
    return ncclSuccess;
  }
  // All the group's streams wait for each other.
  std::vector<mark> after;
  for (const operation& each : group) {
    if (each.on->destroyed) violation(std::string(each.name) + " uses a destroyed stream");
    if (each.on->capturing) violation(std::string(each.name) + " uses a capturing stream");
    if (each.on != first) after.push_back(each.on->push({}));
  }
  push_kernel(self, *first, group, std::move(after));
  for (const operation& each : group)
    if (each.on != first) each.on->push({.after = {self.last_kernel}});
  return ncclSuccess;
}

}  // namespace

ncclResult_t communicator::launch(lock& held, std::vector<operation> group) {
  check_no_other_launch(owner);
  if (on_loop()) ++owner.launches_on_loop;
  owner.launching = this;
  ++owner.launches;
  owner.most_calls = std::max(owner.most_calls, std::ssize(group));
  if (size == 1 && std::ranges::all_of(group, &operation::is_collective)) {
    const ncclResult_t result = queue_kernel(*this, held, group);
    owner.launching = nullptr;
    if (!blocking) state = result;
    return result;
  }

  if (!blocking)
    for (const operation& each : group) ++each.on->launches;
  return start(held, [this, group = std::move(group)](lock& own) {
    ncclResult_t result = prepare_launch(*this, own, group);
    if (result == ncclSuccess) result = queue_kernel(*this, own, group);
    if (result != ncclSuccess && !blocking) {
      // Earlier kernels now end with garbage, and for a while nothing says so.
      abort_flag = true;
      owner.changed.notify_all();
      owner.changed.wait_for(own, std::chrono::milliseconds(50), [&] { return ending; });
    }
    if (!blocking)
      for (const operation& each : group) --each.on->launches;
    if (owner.launching == this) owner.launching = nullptr;
    return result;
  });
}

}  // namespace stand_in
