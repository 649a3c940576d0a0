#include "comm/closing_groups.hpp"

#include "comm/device_group.hpp"

namespace convene::comm {
namespace {

void close_in_backend(comm_state& group) noexcept {
  group.gpus.reset();
  group.backend_group.reset();
}

/// Lets go of the groups for whose `device_group` `is_done` returns true. Returns how many.
template <class IsDone>
std::size_t let_go(std::vector<std::shared_ptr<comm_state>>& groups, IsDone is_done) {
  return std::erase_if(groups, [&](const std::shared_ptr<comm_state>& group) {
    if (!is_done(*group->gpus)) return false;
    group->gpus->leave();
    close_in_backend(*group);
    return true;
  });
}

}  // namespace

void closing_groups::add(const std::shared_ptr<comm_state>& group) {
  if (group->gpus->begin_closing()) return groups_.push_back(group);
  group->gpus->leave();
  group->gpus.reset();
}

bool closing_groups::poll() {
  return let_go(groups_, [](device_group& gpus) { return !gpus.continue_closing(); }) > 0;
}

bool closing_groups::try_clear() {
  let_go(groups_, [](device_group& gpus) { return gpus.stop_closing(); });
  return groups_.empty();
}

void closing_groups::discard() noexcept {
  // An exception in `let_go` may have left a pointer that has been moved from.
  for (const auto& group : std::exchange(groups_, {})) {
    if (group) close_in_backend(*group);
  }
}

}  // namespace convene::comm
