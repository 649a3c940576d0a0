#include <convene/communicator.hpp>

#include "comm/comm_handle.hpp"
#include "core/failure.hpp"

namespace convene {

int communicator::rank() const noexcept { return group_ ? group_->state->ranks->rank() : -1; }

int communicator::size() const noexcept { return group_ ? group_->state->ranks->size() : 0; }

std::uint64_t communicator::id() const noexcept { return group_ ? group_->state->id : 0; }

std::uint64_t communicator::epoch() const noexcept { return group_ ? group_->state->epoch : 0; }

std::vector<int> communicator::members() const {
  return group_ ? group_->state->ranks->peers() : std::vector<int>();
}

int communicator::rank_of(int member) const {
  if (!group_) throw_empty("rank_of");
  const mesh::group& ranks = *group_->state->ranks;
  const int found = member >= 0 && member < ranks.mesh_size() ? ranks.rank_of(member) : -1;
  if (found >= 0) return found;
  core::raise(errc::invalid_argument, "rank_of: rank {} of the world is not a member", member);
}

std::string communicator::transport(int peer) const {
  if (!group_) throw_empty("transport");
  if (peer < 0 || peer >= size()) {
    core::raise(errc::invalid_argument, "transport: the peer is {}, but the ranks are 0 to {}",
                peer, size() - 1);
  }
  const std::string_view link = group_->engine->links.name(group_->state->ranks->peer_of(peer));
  return group_->engine->offloader.users_backend().value_or(std::string(link));
}

std::optional<int> communicator::cuda_device() const noexcept {
  return group_ ? group_->engine->settings.cuda_device : std::nullopt;
}

communicator::executor_type communicator::get_executor() const noexcept {
  return group_ ? group_->engine->executor() : executor_type();
}

counters communicator::counters() const noexcept {
  return group_ ? group_->engine->calls.totals() : convene::counters();
}

std::vector<operation_record> communicator::pending_operations(std::size_t most) const {
  return group_ ? group_->engine->calls.pending(most) : std::vector<operation_record>();
}

std::vector<operation_record> communicator::recent_operations() const {
  if (!group_ || !group_->engine->settings.reporter) return {};
  return group_->engine->settings.reporter->recent();
}

tensor communicator::allocate(dtype type, const shape& extents) const {
  if (!group_) throw_empty("allocate");
  const auto shared = group_->engine->links.arena.lock();
  const auto memory =
      shared != nullptr ? shared->allocate(extents.elements() * size_of(type)) : nullptr;
  return memory ? tensor(tensor_view(memory.get(), type, extents), memory) : tensor(type, extents);
}

communicator communicator::lane(std::uint64_t id) const {
  if (!group_) throw_empty("lane");
  return detail::comm_handle::open_lane(group_->engine, group_->state, id);
}

void communicator::abort() const {
  if (!group_) return;
  try {
    group_->abort(error(errc::aborted, fmt::format("aborted by rank {}", rank()), {rank()}));
  } catch (const std::bad_alloc&) {
    group_->engine->run_out_of_memory();
  }
}

void communicator::evict(int member) const {
  if (!group_) throw_empty("evict");
  if (member < 0 || member >= size()) {
    core::raise(errc::invalid_argument, "evict: the rank is {}, but the ranks are 0 to {}", member,
                size() - 1);
  }
  group_->evict(member);
}

void communicator::throw_empty(std::string_view operation) {
  core::raise(errc::invalid_argument, "{}: the communicator is empty", operation);
}

const asio::any_io_executor& detail::executor_of(const comm_handle& comm) noexcept {
  return comm.engine->executor();
}

void detail::run_out_of_memory(comm_handle& comm) noexcept { comm.engine->run_out_of_memory(); }

}  // namespace convene
