#include "stand_in/communicator.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace stand_in {
namespace {

struct complaint {
  std::string text;
};

struct placement {
  std::size_t host;
  long device;
};

ncclResult_t connect_peers(communicator& self, communicator& abortable) {
  ncclResult_t result = ncclSystemError;
  const wait_predicate go_on = abortable.host_wait_predicate(result);
  if (!self.links.connect(self.name, go_on)) return result;

  const char* host = std::getenv("NCCL_HOSTID");
  placement own{std::hash<std::string_view>{}(host != nullptr ? host : ""), self.owner.index};
  std::vector<placement> placements(self.peers.size(), own);
  std::vector<transfer> transfers;
  for (int peer = 0; peer < self.size; ++peer) {
    if (peer == self.rank) continue;
    transfers.push_back({peer, channel::collective, true, &own, sizeof own});
    transfers.push_back({peer, channel::collective, false, placements.data() + peer, sizeof own});
  }
  if (!self.links.exchange(transfers, go_on)) return result;
  for (const placement& one : placements) {
    const auto same = [&](const placement& other) {
      return one.host == other.host && one.device == other.device;
    };
    if (std::ranges::count_if(placements, same) > 1) return ncclInvalidUsage;
  }
  return ncclSuccess;
}

/// Aborting `abortable`, which is `self` or its parent, interrupts it.
ncclResult_t initialise(lock& held, communicator& self, communicator& abortable) {
  // Real NCCL loads its kernels here, which waits for those that are running.
  device& owner = self.owner;
  const std::vector<mark> running = tails(owner);
  while (!abortable.abort_flag && (owner.hold_init != 0 || !all_reached(running)))
    owner.changed.wait(held);
  if (abortable.abort_flag) return ncclInternalError;
  held.unlock();
  const ncclResult_t result = connect_peers(self, abortable);
  held.lock();
  if (result == ncclInvalidUsage) return complain(result, "two ranks share a device");
  return result == ncclSuccess ? result : complain(result, "the ranks could not connect");
}

}  // namespace

ncclResult_t complain(ncclResult_t code, const std::string& why) {
  immortal<complaint>().text = why;
  return code;
}

const std::string& last_complaint() { return immortal<complaint>().text; }

communicator::communicator(device& its_device, int its_rank, int its_size, bool is_blocking)
    : owner(its_device),
      rank(its_rank),
      size(its_size),
      blocking(is_blocking),
      links(rank, size),
      peers(static_cast<std::size_t>(size)) {}

ncclResult_t communicator::start(lock& held, std::function<ncclResult_t(lock&)> job) {
  if (blocking) return job(held);
  state = ncclInProgress;
  job_running = true;
  std::thread([self = shared_from_this(), job = std::move(job)] {
    lock own = take_lock();
    const ncclResult_t result = job(own);
    if (self->state == ncclInProgress) self->state = result;
    self->job_running = false;
    self->owner.changed.notify_all();
  }).detach();
  // So that the job sometimes ends before the call that began it.
  if (owner.draw(8) == 0)
    owner.changed.wait_for(held, std::chrono::microseconds(200), [&] { return !job_running; });
  return ncclInProgress;
}

wait_predicate communicator::host_wait_predicate(ncclResult_t& result) {
  return [this, &result](bool peer_lost) {
    const lock held = take_lock();
    const bool noticed = peer_lost && owner.silent_death == 0;
    if (noticed) result = ncclRemoteError;
    return !noticed && !abort_flag;
  };
}

ncclResult_t communicator::init(lock& held, std::string id) {
  name = std::move(id);
  return start(held, [this](lock& own) { return initialise(own, *this, *this); });
}

ncclResult_t communicator::split(lock& held, const std::shared_ptr<communicator>& child,
                                 std::function<void()> made) {
  child->name = name + "." + std::to_string(++children);
  return start(held, [this, child, made = std::move(made)](lock& own) {
    const ncclResult_t result = initialise(own, *child, *this);
    made();  // As in NCCL, the caller gets a handle to abort even if it has failed.
    return result;
  });
}

ncclResult_t communicator::revoke(lock& held) {
  revoked = true;
  if (owner.futile_revokes != 0) return ncclSuccess;
  abort_flag = true;
  owner.changed.notify_all();
  while (job_running) owner.changed.wait(held);
  return start(held, [this](lock& own) {
    while (owner.context_lock != 0 || owner.hold_revokes != 0 || unfinished != 0)
      owner.changed.wait(own);
    // NCCL takes far longer to stop its proxy. A call that is stuck in a connect needs a tick.
    owner.changed.wait_for(own, std::chrono::milliseconds(20), [] { return false; });
    links.shut_down();
    abort_flag = ending;
    return ncclSuccess;
  });
}

void communicator::end(lock& held, bool abort) {
  if (revoked && graph_nodes != 0) violation("a revoked communicator is freed before its graphs");
  ending = true;
  abort_flag |= abort;
  if (owner.launching == this) owner.launching = nullptr;
  owner.changed.notify_all();
  while (job_running || graph_nodes != 0 || owner.context_lock != 0) owner.changed.wait(held);
  wait_for_all(held, tails(owner));
  if (!abort) {
    held.unlock();
    links.disconnect();
    held.lock();
  }
  while ((abort ? owner.hold_aborts : owner.hold_destroys) != 0) owner.changed.wait(held);
}

}  // namespace stand_in
