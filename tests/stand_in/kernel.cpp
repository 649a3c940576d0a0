// The device's part of a group. Every rank sends straight to each rank that needs its data.

#include <cmath>
#include <cstring>
#include <span>

#include "stand_in/communicator.hpp"
#include "stand_in/memory.hpp"
#include "support/oracle.hpp"

namespace stand_in {
namespace {

namespace oracle = convene::test;
using convene::dtype;

// In the order of ncclDataType_t and ncclRedOp_t.
constexpr std::array nccl_dtypes{dtype::int8,     dtype::uint8,       dtype::int32,
                                 dtype::uint32,   dtype::int64,       dtype::uint64,
                                 dtype::float16,  dtype::float32,     dtype::float64,
                                 dtype::bfloat16, dtype::float8_e4m3, dtype::float8_e5m2};
constexpr std::array nccl_reductions{convene::reduce_op::sum, convene::reduce_op::product,
                                     convene::reduce_op::max, convene::reduce_op::min,
                                     convene::reduce_op::average};

double combine(ncclRedOp_t op, double left, double right) {
  if (op == ncclMin) return std::fmin(left, right);
  if (op == ncclMax) return std::fmax(left, right);
  return op == ncclProd ? left * right : left + right;
}

// Unlike the oracle, NCCL rounds to the element type at every step, its min and max drop NaN, and
// its average scales each input first.
oracle::bytes fold_like_nccl(const operation& each, std::vector<oracle::bytes>& inputs) {
  const dtype type = nccl_dtypes.at(each.type);
  if (!oracle::is_float(type)) return oracle::fold(type, nccl_reductions.at(each.op), inputs);
  std::vector<double> values(each.count);
  const auto rounded = [&](auto value_at) {
    for (std::size_t i = 0; i < each.count; ++i) values[i] = value_at(i);
    return oracle::to_floats(type, values);
  };
  if (each.op == ncclAvg) {
    const std::array share{1.0 / static_cast<double>(inputs.size())};
    const double scale = oracle::float_at(type, oracle::to_floats(type, share), 0);
    for (oracle::bytes& input : inputs)
      input = rounded([&](std::size_t i) { return oracle::float_at(type, input, i) * scale; });
  }
  oracle::bytes total = std::move(inputs.front());
  for (const oracle::bytes& input : std::span(inputs).subspan(1)) {
    total = rounded([&](std::size_t i) {
      return combine(each.op, oracle::float_at(type, total, i), oracle::float_at(type, input, i));
    });
  }
  return total;
}

// An operation with its buffers pinned.
struct step {
  step(const communicator& self, const operation& what) : op(&what), chunk(what.bytes()) {
    const bool is_root = self.rank == what.peer;
    const bool reads = what.what != verb::receive && (what.what != verb::broadcast || is_root);
    const bool writes = what.what != verb::send && (what.what != verb::reduce || is_root);
    const std::size_t whole = chunk * self.peers.size();
    if (reads) input = hold(self, what.input, what.what == verb::reduce_scatter ? whole : chunk);
    if (writes) output_size = what.what == verb::all_gather ? whole : chunk;
    output = hold(self, what.output, output_size);
  }

  std::shared_ptr<std::byte> hold(const communicator& self, const void* pointer, std::size_t size) {
    auto pinned = pin(pointer, size, op->name);
    if (pinned && owner_of(pointer) != &self.owner)
      violation(std::string(op->name) + " uses the memory of another device");
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    misaligned |= pinned && op->reduces() && address % op->element_size() != 0;
    return pinned;
  }

  std::byte* input_for(int rank) const {
    return input.get() + (op->what == verb::reduce_scatter ? offset(rank) : 0);
  }
  std::byte* output_from(int rank) {
    if (op->reduces()) return contributions[static_cast<std::size_t>(rank)].data();
    return output.get() + (op->what == verb::all_gather ? offset(rank) : 0);
  }
  std::size_t offset(int rank) const { return chunk * static_cast<std::size_t>(rank); }

  const operation* op;
  std::size_t chunk;
  std::shared_ptr<std::byte> input;
  std::shared_ptr<std::byte> output;
  std::size_t output_size = 0;
  bool misaligned = false;
  std::vector<oracle::bytes> contributions;
  oracle::bytes acks;
};

void plan_collective(communicator& self, step& each, std::vector<transfer>& transfers) {
  const operation& op = *each.op;
  if (op.reduces() && each.output)
    each.contributions.assign(self.peers.size(), oracle::bytes(each.chunk));
  for (int peer = 0; peer < self.size; ++peer) {
    if (peer == self.rank) continue;
    if (each.input && (op.what != verb::reduce || peer == op.peer))
      transfers.push_back({peer, channel::collective, true, each.input_for(peer), each.chunk});
    if (each.output && (op.what != verb::broadcast || peer == op.peer))
      transfers.push_back({peer, channel::collective, false, each.output_from(peer), each.chunk});
  }
}

// A receive sends one byte back, and a send waits for it unless it is buffered.
void plan_direct(communicator& self, step& each, bool buffered, std::vector<transfer>& transfers) {
  const int peer = each.op->peer;
  if (peer == self.rank) return;
  const bool sending = each.op->what == verb::send;
  std::size_t& due = self.peer(peer).acks_due;
  if (!sending) {
    each.acks.resize(1);
  } else if (buffered) {
    ++due;
    due -= self.links.discard(peer, channel::acks, due);
  } else {
    each.acks.resize(due + 1);
    due = 0;
  }
  std::byte* data = sending ? each.input.get() : each.output.get();
  transfers.push_back({peer, channel::direct, sending, data, each.chunk});
  transfers.push_back({peer, channel::acks, !sending, each.acks.data(), each.acks.size()});
}

// Before 2.29.7, NCCL's average of floats over one rank deals the elements out to blocks of 16 KiB
// with a division that rounds down, and so may leave the last few unwritten.
std::size_t bytes_written(const communicator& self, const operation& op) {
  if (self.size > 1 || op.op != ncclAvg || !oracle::is_float(nccl_dtypes.at(op.type)) ||
      op.count == 0)
    return op.bytes();
  const std::size_t blocks = std::min<std::size_t>(32, (op.bytes() + 16383) / 16384);
  const std::size_t pack = 16 / op.element_size();
  const std::size_t share = (op.count / blocks + pack - 1) / pack * pack;
  return std::min(op.count, blocks * share) * op.element_size();
}

// Adds what a rank gives to itself, and reduces.
void finish_steps(const communicator& self, std::vector<step>& steps) {
  auto own_send = steps.begin();
  for (step& each : steps) {
    const std::byte* own = each.input ? each.input_for(self.rank) : nullptr;
    if (each.op->what == verb::receive && each.op->peer == self.rank) {
      while (own_send->op->what != verb::send || own_send->op->peer != self.rank) ++own_send;
      own = (own_send++)->input.get();
    }
    if (own == nullptr || !each.output) continue;
    std::memmove(each.output_from(self.rank), own, each.chunk);
    if (!each.op->reduces()) continue;
    std::memcpy(each.output.get(), fold_like_nccl(*each.op, each.contributions).data(),
                bytes_written(self, *each.op));
  }
}

void execute(communicator& self, lock& held, const std::vector<operation>& group) {
  device& owner = self.owner;
  std::vector<step> steps;
  steps.reserve(group.size());
  for (const operation& each : group) steps.emplace_back(self, each);
  const auto stopped = [&] { return self.abort_flag || owner.sticky_error != 0; };
  while (owner.hold_kernels != 0 && !stopped()) owner.changed.wait(held);
  for (const step& each : steps)
    if (each.misaligned && !stopped()) owner.sticky_error = cudaErrorMisalignedAddress;
  if (owner.sticky_error != 0) return;

  const bool buffered = owner.buffered_sends != 0;
  bool aborted = self.abort_flag;
  held.unlock();
  std::vector<transfer> transfers;
  for (step& each : steps) {
    if (each.op->is_collective()) {
      plan_collective(self, each, transfers);
    } else {
      plan_direct(self, each, buffered, transfers);
    }
  }
  // A vanished peer is reported, but the kernel goes on waiting for it.
  const wait_predicate go_on = [&](bool peer_lost) {
    const lock own = take_lock();
    if (peer_lost && owner.silent_death == 0 && self.kernel_error == ncclSuccess)
      self.kernel_error = complain(ncclRemoteError, "a peer has closed its connection");
    aborted = self.abort_flag;
    return !stopped();
  };
  if (!aborted && self.links.exchange(transfers, go_on)) {
    finish_steps(self, steps);
  } else if (aborted) {
    self.links.send_garbage(transfers);
    for (const step& each : steps)
      if (each.output) std::memset(each.output.get(), garbage, each.output_size);
  }
  held.lock();
}

}  // namespace

std::size_t operation::element_size() const { return convene::size_of(nccl_dtypes.at(type)); }

void communicator::run_kernel(lock& held, const std::vector<operation>& group) {
  while (owner.kernel_resident) owner.changed.wait(held);
  if (owner.sticky_error == 0) {
    owner.kernel_resident = true;
    ++owner.kernels;
    execute(*this, held, group);
    owner.kernel_resident = false;
  }
  --owner.queued_kernels;
  --unfinished;
}

}  // namespace stand_in
