// NCCL's entry points, and the group that each thread is building.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include "stand_in/call.hpp"
#include "stand_in/communicator.hpp"

using namespace stand_in;

namespace {

struct open_group {
  std::shared_ptr<communicator> comm;
  std::vector<operation> operations;
  ncclResult_t error = ncclSuccess;
};

// An init or a destroy that fails leaves this raised, as in real NCCL.
thread_local int group_depth = 0;
thread_local open_group this_group;

auto& comm_handles() { return immortal<handles<ncclComm_t, communicator>>(); }

// Takes the communicator for this thread, until `user` is cleared.
std::shared_ptr<communicator> claim(call& self, ncclComm_t handle) {
  auto comm = comm_handles().find(handle, self.name, "uses a communicator after Abort or Destroy");
  if (comm->user != std::thread::id() && comm->user != std::this_thread::get_id())
    violation(std::string(self.name) + " overlaps another call on its communicator");
  comm->user = std::this_thread::get_id();
  comm->owner.jitter(self.held);  // Else the lock would hide every overlap of short calls.
  return comm;
}

// Real NCCL would defer the call until the group ends, which after a failure is never.
void check_no_group(const call& self) {
  if (group_depth != 0) violation(std::string(self.name) + " is called in an open group");
}

ncclResult_t check_ready(communicator& comm) {
  if (comm.status() != ncclInProgress) return comm.status();
  return comm.state = complain(ncclInvalidArgument, "the last call is still in progress");
}

ncclResult_t check_operation(communicator& comm, const operation& each) {
  if (comm.revoked) return complain(ncclInvalidUsage, "the communicator has been revoked");
  if (const ncclResult_t result = check_ready(comm); result != ncclSuccess) return result;
  if (each.type >= ncclNumTypes || each.op > ncclAvg || each.peer < 0 || each.peer >= comm.size ||
      (each.reduces() && each.type > ncclBfloat16))
    return complain(ncclInvalidArgument, "invalid type, reduction or rank");
  if (!each.on || &each.on->owner != &comm.owner)
    return complain(ncclUnhandledCudaError, "the stream is on another device");
  return ncclSuccess;
}

ncclResult_t end_group(call& self) {
  if (--group_depth != 0) return ncclSuccess;
  auto [comm, operations, result] = std::exchange(this_group, {});
  if (result == ncclSuccess && !operations.empty())
    result = comm->launch(self.held, std::move(operations));
  if (comm) comm->user = {};
  return result;
}

ncclResult_t submit(const char* name, ncclComm_t handle, cudaStream_t on, operation each) {
  // On the loop, a launch is a violation only if it has to connect.
  call self(name, may_block::no);
  if (handle == nullptr) return complain(ncclInvalidArgument, "the communicator is null");
  const auto comm = claim(self, handle);
  if (this_group.comm && this_group.comm != comm)
    violation("a group with several communicators is not imitated");
  this_group.comm = comm;
  each.name = name;
  // A collective of one rank is a plain copy, for which NCCL does not set the current device.
  const bool is_copy = comm->size == 1 && each.is_collective();
  each.on = find_stream(on, is_copy ? current_device() : comm->owner, name);
  ++group_depth;
  const ncclResult_t result = check_operation(*comm, each);
  if (result != ncclSuccess) {
    this_group.error = result;
    if (!comm->blocking) comm->state = result;
  } else if (each.count != 0 || !each.is_collective()) {
    self.check_no_launch(*each.on);
    this_group.operations.push_back(std::move(each));
  }
  const ncclResult_t launched = end_group(self);
  return result != ncclSuccess ? result : launched;
}

// Gives 0 or 1, or something else if the config is bad. Older layouts are prefixes of this one.
int blocking_mode(const ncclConfig_t* given) {
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = defaults;
  if (given != nullptr) {
    std::size_t size = 0;
    std::memcpy(&size, static_cast<const void*>(given), sizeof size);
    config.magic = 0;
    std::memcpy(&config, static_cast<const void*>(given), std::min(size, sizeof config));
  }
  if (config.blocking == NCCL_CONFIG_UNDEF_INT) config.blocking = 1;
  if (config.magic != defaults.magic || config.blocking < 0 || config.blocking > 1) return -1;
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  if (forced == nullptr || (*forced != '0' && *forced != '1')) return config.blocking;
  return *forced - '0';
}

ncclResult_t init_rank(const char* name, ncclComm_t* handle, int size, const ncclUniqueId& id,
                       int rank, const ncclConfig_t* config) {
  call self(name, may_block::yes);
  check_no_group(self);
  ++group_depth;
  try {
    self.enter(self.context());
  } catch (const cuda_failure& failure) {
    return complain(ncclUnhandledCudaError, "CUDA error " + std::to_string(failure.code));
  }
  device& owner = current_device();
  ++owner.inits;
  if (owner.fail_init != 0) return complain(injected(owner.fail_init), "fail_init is set");
  --group_depth;
  const int blocking = blocking_mode(config);
  if (handle == nullptr || rank < 0 || rank >= size || blocking < 0)
    return complain(ncclInvalidArgument, "invalid handle, rank or config");

  const auto comm = std::make_shared<communicator>(owner, rank, size, blocking == 1);
  const ncclResult_t result = comm->init(self.held, {id.internal, strnlen(id.internal, 64)});
  const bool made = result == ncclSuccess || result == ncclInProgress;
  *handle = made ? comm_handles().add(comm) : nullptr;
  if (made) ++owner.communicators;
  return result;
}

ncclResult_t end_communicator(const char* name, ncclComm_t handle, bool abort) {
  call self(name, may_block::yes);
  if (handle == nullptr) return ncclSuccess;
  check_no_group(self);
  const auto comm = claim(self, handle);
  ++(abort ? comm->owner.aborts : comm->owner.destroys);
  if (abort && !comm->revoked) ++comm->owner.stops;
  if (const ncclResult_t result = abort ? ncclSuccess : check_ready(*comm); result != ncclSuccess) {
    ++group_depth;
    comm->user = {};
    return result;
  }
  comm->end(self.held, abort);
  comm_handles().remove(handle);
  --comm->owner.communicators;
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  const call self(__func__, may_block::yes);
  const auto chosen = static_cast<int>(process().nccl_version);
  *version = chosen != 0 ? chosen : std::max(NCCL_VERSION_CODE, 22807);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const call self(__func__, may_block::yes);
  ++current_device().ids;
  std::random_device random;
  std::string name = "nccl-stand-in";
  for (int word = 0; word < 3; ++word) name.append("-").append(std::to_string(random()));
  *id = {};
  name.copy(id->internal, sizeof id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init_rank(__func__, comm, size, id, rank, config);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init_rank(__func__, comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  call self(__func__, may_block::yes);
  check_no_group(self);
  const auto parent = claim(self, handle);
  if (color != 0 || key != parent->rank)
    violation("a split that changes the ranks is not imitated");
  ++parent->owner.splits;
  const int blocking = config == nullptr ? int{parent->blocking} : blocking_mode(config);
  ncclResult_t result = blocking < 0 ? ncclInvalidArgument : check_ready(*parent);
  if (result == ncclSuccess) {
    *made = nullptr;
    const auto child =
        std::make_shared<communicator>(parent->owner, parent->rank, parent->size, blocking == 1);
    result = parent->split(self.held, child, [child, made] {
      std::atomic_ref(*made).store(comm_handles().add(child));
      ++child->owner.communicators;
    });
  }
  parent->user = {};
  return result;
}

// It frees nothing, so unlike the others it may overlap a call that is stuck. Older headers lack
// it.
extern "C" ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags) {
  call self(__func__, may_block::yes);
  check_no_group(self);
  const auto comm = comm_handles().find(handle, self.name, "uses a communicator after its end");
  if (flags != 0 || comm->revoked) return ncclInvalidArgument;
  ++comm->owner.revokes;
  ++comm->owner.stops;
  return comm->revoke(self.held);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end_communicator(__func__, comm, false); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return end_communicator(__func__, comm, true); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  call self(__func__, may_block::no);
  if (handle == nullptr) return complain(ncclInvalidArgument, "the communicator is null");
  const auto comm = claim(self, handle);
  if (const std::chrono::microseconds delay(comm->owner.poll_delay_us); delay.count() != 0)
    comm->owner.changed.wait_for(self.held, delay, [] { return false; });
  if (comm->owner.async_error != 0 && comm->unfinished != 0 && comm->kernel_error == ncclSuccess)
    comm->kernel_error = complain(injected(comm->owner.async_error), "async_error is set");
  *state = comm->status();
  if (group_depth == 0 || this_group.comm != comm) comm->user = {};
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  const call self(__func__, may_block::no);
  constexpr std::array texts{"no error",       "unhandled cuda error", "unhandled system error",
                             "internal error", "invalid argument",     "invalid usage",
                             "remote error",   "in progress"};
  return result < texts.size() ? texts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) {
  const call self(__func__, may_block::no);
  thread_local std::array<char, 128> copy;
  copy[last_complaint().copy(copy.data(), copy.size() - 1)] = 0;
  return copy.data();
}

ncclResult_t ncclGroupStart() {
  const call self(__func__, may_block::no);
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  call self(__func__, may_block::no);
  return group_depth == 0 ? complain(ncclInvalidUsage, "no group is open") : end_group(self);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t on) {
  return submit(__func__, comm, on, {verb::all_reduce, input, output, count, type, op});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t on) {
  return submit(__func__, comm, on, {verb::reduce, input, output, count, type, op, root});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t on) {
  return submit(__func__, comm, on, {verb::reduce_scatter, input, output, count, type, op});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t on) {
  return submit(__func__, comm, on, {verb::broadcast, input, output, count, type, ncclSum, root});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t on) {
  return submit(__func__, comm, on, {verb::all_gather, input, output, count, type});
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t on) {
  return submit(__func__, comm, on, {verb::send, input, nullptr, count, type, ncclSum, peer});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t on) {
  return submit(__func__, comm, on, {verb::receive, nullptr, output, count, type, ncclSum, peer});
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
