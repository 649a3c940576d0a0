#include "queue/turn_calls.hpp"

#include <algorithm>
#include <ranges>

#include "backend/dispatcher.hpp"
#include "comm/validate.hpp"
#include "core/failure.hpp"
#include "nccl/buffer_checks.hpp"

namespace convene::queue {

using detail::op_kind;
using role = comm::logged_call::role;

turn_calls::turn_calls(detail::queue_state& queue, nccl::turn& launcher)
    : queue_(queue), launcher_(launcher), rank_(queue.group.rank()), size_(queue.group.size()) {
  log_.reserve(turn::max_calls + 1);  // The end of a recording always fits.
}

void turn_calls::call(const detail::op_args& args) {
  require_room(1);
  if (const error e = comm::validate(args, rank_, size_, false)) throw exception(e);
  nccl::check_buffers(args, rank_, launcher_.device());
  if (args.kind == op_kind::all_to_all) {
    for (int peer = 0; peer < size_; ++peer) require_peer(peer);
  } else if (!is_collective(args.kind)) {
    if (args.peer == rank_)
      core::raise(errc::invalid_argument, "only a batch can reach this rank itself");
    require_peer(args.peer);
  } else if (const std::size_t bytes =
                 std::max(args.in.bytes(), args.uses_output(rank_) ? args.out.bytes() : 0);
             bytes > queue_.plan.max_bytes) {
    core::raise(errc::limit_exceeded, "a buffer has {} bytes, but the queue's max_bytes is {}",
                bytes, queue_.plan.max_bytes);
  }
  log_.add(args, rank_);

  backend::operation op;
  static_cast<backend::arguments&>(op) =
      backends::arguments_of(args, comm::signature_of(args, rank_), rank_);
  op.rank = rank_;
  op.size = size_;
  launcher_.call(op);
}

void turn_calls::send_recv(const batch& transfers) {
  require_room(transfers.entries().size());
  if (const error e = comm::validate(transfers, size_)) throw exception(e);
  for (const batch::entry& each : transfers.entries()) {
    require_peer(each.peer);
    if (each.layout != nullptr)
      core::raise(errc::unsupported,
                  "a turn's calls go straight to NCCL, which takes no strided buffer");
    if (each.count > 0)
      nccl::check_view(detail::buffer<std::byte>(each.view()), false, "buffer", launcher_.device());
  }
  require_own_pairs(transfers);
  for (const batch::entry& each : transfers.entries()) log_.add(each);
  launcher_.call(transfers.entries());
}

std::uint64_t turn_calls::begin_recording() {
  require_room(1);
  if (recording_ != 0) core::raise(errc::invalid_argument, "a recording is in progress");
  if (!launcher_.is_capturing())
    core::raise(errc::invalid_argument, "the turn's stream is not being captured");
  if (queue_.engine().offloader.has_local_peers()) {
    core::raise(errc::unsupported,
                "NCCL's graphs can deadlock if a process has several ranks of the world");
  }
  queue_.nccl->note_capture();
  recording_ = ++queue_.recordings;
  log_.add(role::begin_recording, recording_);
  return recording_;
}

void turn_calls::end_recording() noexcept {
  if (!is_closed_) log_.add(role::end_recording, std::exchange(recording_, 0));
}

void turn_calls::launch(cuda_graph_exec graph, std::uint64_t recording) {
  require_room(1);
  if (recording_ != 0) core::raise(errc::invalid_argument, "a recording is in progress");
  if (graph == nullptr) core::raise(errc::invalid_argument, "the graph is null");
  log_.add(role::launch, recording);
  launcher_.launch(graph);
}

void turn_calls::require_room(std::size_t calls) const {
  if (is_closed_) core::raise(errc::invalid_argument, "the turn has been finished");
  if (log_.calls().size() + calls > turn::max_calls)
    core::raise(errc::limit_exceeded, "a turn may have at most {} calls", turn::max_calls);
}

void turn_calls::require_peer(int peer) const {
  if (queue_.plan.peers[static_cast<std::size_t>(peer)]) return;
  core::raise(errc::invalid_argument, "rank {} is not among the queue's peers", peer);
}

/// NCCL would fail the whole communicator for a transfer to this rank that has only one end.
void turn_calls::require_own_pairs(const batch& transfers) const {
  const auto own = [&](bool sends) {
    return transfers.entries() | std::views::filter([this, sends](const batch::entry& each) {
             return each.peer == rank_ && each.is_send == sends;
           });
  };
  const auto is_alike = [](const batch::entry& a, const batch::entry& b) {
    return a.count == b.count && (a.type == b.type || a.count == 0);
  };
  if (std::ranges::equal(own(true), own(false), is_alike)) return;
  core::raise(errc::invalid_argument, "the batch's sends to this rank do not match its receives");
}

}  // namespace convene::queue
