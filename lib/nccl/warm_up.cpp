#include "nccl/warm_up.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "nccl/communicator.hpp"

namespace convene::nccl {
namespace {

constexpr int bytes_type = code_of(dtype::uint8);

/// NCCL picks an algorithm by the call and its size, and by whether a switch can do the reduction,
/// as it can a sum of floats but no product. All these calls are in place.
void run_collectives(communicator& comm, std::byte* data, std::size_t bytes, std::size_t ranks) {
  const api& nccl = *comm.nccl;
  const cuda_stream stream = comm.stream;
  const std::size_t piece = bytes / ranks / sizeof(float) * sizeof(float);
  std::byte* const own = data + piece * static_cast<std::size_t>(comm.rank());
  for (const auto& way :
       {std::pair(dtype::float32, reduce_op::sum), std::pair(dtype::uint32, reduce_op::product)}) {
    const int type = code_of(way.first);
    const int op = code_of(way.second);
    const std::size_t count = bytes / sizeof(float);
    comm.call_directly(
        [&](handle raw) { return nccl.all_reduce(data, data, count, type, op, raw, stream); });
    comm.call_directly(
        [&](handle raw) { return nccl.reduce(data, data, count, type, op, 0, raw, stream); });
    comm.call_directly([&](handle raw) {
      return nccl.reduce_scatter(data, own, piece / sizeof(float), type, op, raw, stream);
    });
  }
  comm.call_directly(
      [&](handle raw) { return nccl.all_gather(own, data, piece, bytes_type, raw, stream); });
  comm.call_directly(
      [&](handle raw) { return nccl.broadcast(data, data, bytes, bytes_type, 0, raw, stream); });
}

/// One byte each way connects all of a peer's channels.
void greet_peers(communicator& comm, std::byte* data, const std::vector<bool>& peers) {
  const api& nccl = *comm.nccl;
  comm.call_directly([&](handle raw) {
    return nccl.as_group([&] {
      result code = success;
      for (int peer = 0; peer < std::ssize(peers) && !is_error(code); ++peer) {
        if (!peers[static_cast<std::size_t>(peer)]) continue;
        code = nccl.send(data, 1, bytes_type, peer, raw, comm.stream);
        if (!is_error(code))
          code = nccl.recv(data + 1 + peer, 1, bytes_type, peer, raw, comm.stream);
      }
      return code;
    });
  });
}

}  // namespace

void warm_up(communicator& comm, const warm_up_plan& plan) noexcept try {
  cuda::gpu& gpu = *comm.gpu;
  gpu.adopt_thread();
  const std::size_t ranks = plan.peers.size();
  const std::size_t least = sizeof(float) * ranks;
  const std::size_t most = std::max(plan.max_bytes, least);
  std::shared_ptr<void> scratch = gpu.allocate(most, comm.stream);
  auto* const data = static_cast<std::byte*>(scratch.get());
  for (std::size_t bytes = least; bytes < most; bytes *= 2)
    run_collectives(comm, data, bytes, ranks);
  run_collectives(comm, data, most, ranks);
  greet_peers(comm, data, plan.peers);
  scratch.reset();
  gpu.check(gpu.api.synchronize(comm.stream), "warming up");
  gpu.release_cached_memory();
} catch (...) {
  const error cause = core::to_error(std::current_exception());
  core::retry_allocation([&] { comm.fail(cause); });
}

}  // namespace convene::nccl
