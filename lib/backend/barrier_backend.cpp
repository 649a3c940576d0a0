#include <algorithm>
#include <map>
#include <tuple>

#include <convene/barrier_backend.hpp>
#include <convene/mutex.hpp>

#include "backend/barrier_op.hpp"
#include "core/failure.hpp"

namespace convene {

struct barrier_backend::state {
  struct shared_group {
    shared_group(const asio::any_io_executor& executor, std::size_t size)
        : barriers(executor, static_cast<int>(size)), opened(size) {}

    backends::group_barriers barriers;
    std::vector<bool> opened;  // Whether each rank has ever opened the group.
    std::size_t opens = 0;
    std::size_t closes = 0;
  };

  /// Identifies a part: one rank's share of one operation.
  using part_key = std::tuple<std::uint64_t, std::uint64_t, int, operation_kind>;
  static part_key key_of(const operation& op) noexcept {
    return {op.group, op.id, op.rank, op.kind};
  }

  explicit state(const asio::any_io_executor& executor) : executor_holder(executor) {}

  asio::any_io_executor executor() const {
    asio::any_io_executor found = executor_holder.get_executor();
    if (!found) core::raise(errc::closed, "its executor's context has been destroyed");
    return found;
  }

  /// Throws if a participant has not opened the group in this backend. Each opens it before the
  /// ranks agree on an operation, so that participant must have another backend object.
  static void check_shared(const shared_group& g, const operation& op) {
    const bool paired = op.kind == operation_kind::send || op.kind == operation_kind::recv;
    if (paired ? g.opened[static_cast<std::size_t>(op.peer)] : g.opens == g.opened.size()) return;
    const auto outsider = paired ? op.peer : std::ranges::find(g.opened, false) - g.opened.begin();
    core::raise(errc::unsupported,
                "rank {} has another barrier_backend, but all ranks must be in one process and "
                "share the object",
                outsider);
  }

  // Never locked. It holds the executor, and unlike a bare executor it may outlive the context.
  const convene::mutex executor_holder;

  std::mutex mutex;
  std::map<std::uint64_t, shared_group> groups;
  std::map<part_key, std::weak_ptr<backends::barrier_op>> parts;
  backends::fault_plan faults;
};

barrier_backend::barrier_backend(const asio::any_io_executor& executor)
    : state_(std::make_shared<state>(executor)) {}

void barrier_backend::delay(const selection& which, saturating_duration duration) {
  const std::lock_guard lock(state_->mutex);
  state_->faults.add(which, {.delay = duration, .failure = {}});
}

void barrier_backend::fail(const selection& which, const error& cause) {
  const error failure = cause ? cause : error(errc::backend_failure, "it was told to");
  const std::lock_guard lock(state_->mutex);
  state_->faults.add(which, {.failure = failure});
}

void barrier_backend::open(const group& joined) {
  const std::lock_guard lock(state_->mutex);
  state::shared_group& g =
      state_->groups.try_emplace(joined.id, state_->executor(), joined.members.size())
          .first->second;
  g.opened[static_cast<std::size_t>(joined.rank)] = true;
  ++g.opens;
}

void barrier_backend::close(const group& left) noexcept {
  const std::lock_guard lock(state_->mutex);
  const auto found = state_->groups.find(left.id);
  if (++found->second.closes == found->second.opens) state_->groups.erase(found);
}

void barrier_backend::start(const operation& op) {
  std::unique_lock lock(state_->mutex);
  const state::shared_group& g = state_->groups.at(op.group);
  state::check_shared(g, op);
  const auto part = std::make_shared<backends::barrier_op>(op, g.barriers, state_->executor());
  const state::part_key key = state::key_of(op);
  state_->parts.emplace(key, part);
  const backends::fault planned = state_->faults.take(op);
  lock.unlock();
  part->start(planned, [self = state_, key] {
    const std::lock_guard held(self->mutex);
    self->parts.erase(key);
  });
}

void barrier_backend::cancel(const operation& op) noexcept {
  std::unique_lock lock(state_->mutex);
  const auto found = state_->parts.find(state::key_of(op));
  const auto part = found != state_->parts.end() ? found->second.lock() : nullptr;
  lock.unlock();
  part ? part->cancel() : op.finish(error(errc::cancelled));
}

}  // namespace convene
