#include <map>
#include <mutex>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/group_registry.hpp>

#include "core/failure.hpp"

namespace convene {
namespace {

class group_error_category final : public std::error_category {
 public:
  const char* name() const noexcept override { return "convene.group"; }

  std::string message(int code) const override {
    switch (static_cast<group_errc>(code)) {
      case group_errc::no_group:
        return "no group holds both members";
      case group_errc::several_groups:
        return "several groups hold both members";
      case group_errc::sender_missing:
        return "the sender is in no group";
      case group_errc::receiver_missing:
        return "the receiver is in no group";
    }
    return "unknown error";
  }

  std::error_condition default_error_condition(int /*code*/) const noexcept override {
    return std::errc::invalid_argument;
  }
};

struct registered_group {
  bool serves(device where) const noexcept {
    return kinds != (where.is_host() ? device_kinds::cuda : device_kinds::host);
  }

  /// Returns -1 if `member` is not in the group.
  int rank_of(int member) const {
    const auto found = ranks.find(member);
    return found != ranks.end() ? found->second : -1;
  }

  communicator group;
  std::map<int, int> ranks;  ///< Maps a member to its rank in `group`.
  device_kinds kinds;
};

std::map<int, int> ranks_by_member(std::string_view name, const std::vector<int>& members) {
  std::map<int, int> ranks;
  int rank = 0;
  for (const int member : members) {
    if (const auto [earlier, is_new] = ranks.emplace(member, rank); !is_new) {
      core::raise(errc::invalid_argument, "add: ranks {} and {} of \"{}\" are both member {}",
                  earlier->second, rank, name, member);
    }
    ++rank;
  }
  return ranks;
}

template <class... Args>
[[noreturn]] void raise_no_route(group_errc code, fmt::format_string<Args...> format,
                                 Args&&... args) {
  throw exception(error(code, "between: " + fmt::format(format, std::forward<Args>(args)...)));
}

}  // namespace

const std::error_category& group_category() noexcept {
  static const group_error_category instance;
  return instance;
}

/// Dropping a group's last handle may run a backend's code, so none is dropped under the lock.
struct group_registry::state {
  std::mutex lock;
  std::map<std::string, registered_group, std::less<>> groups;
};

group_registry::group_registry() : state_(std::make_shared<state>()) {}

void group_registry::add(std::string_view name, communicator group, std::vector<int> members,
                         std::optional<device_kinds> kinds) const {
  if (name.empty()) core::raise(errc::invalid_argument, "add: the group's name is empty");
  if (!group) core::raise(errc::invalid_argument, "add: the communicator of \"{}\" is empty", name);
  if (members.empty()) members = group.members();
  if (std::ssize(members) != group.size()) {
    core::raise(errc::invalid_argument, "add: \"{}\" has {} ranks, but {} members are given", name,
                group.size(), members.size());
  }
  if (!kinds) kinds = group.cuda_device() ? device_kinds::both : device_kinds::host;
  registered_group entry{std::move(group), ranks_by_member(name, members), *kinds};
  const std::scoped_lock guard(state_->lock);
  if (!state_->groups.try_emplace(std::string(name), std::move(entry)).second) {
    core::raise(errc::invalid_argument, "add: there is already a group called \"{}\"", name);
  }
}

communicator group_registry::find(std::string_view name) const {
  const std::scoped_lock guard(state_->lock);
  const auto found = state_->groups.find(name);
  return found != state_->groups.end() ? found->second.group : communicator();
}

communicator group_registry::at(std::string_view name) const {
  if (communicator group = find(name)) return group;
  core::raise(errc::invalid_argument, "at: there is no group called \"{}\"", name);
}

bool group_registry::remove(std::string_view name) const {
  std::unique_lock guard(state_->lock);
  const auto removed = state_->groups.extract(std::string(name));
  guard.unlock();
  return !removed.empty();
}

std::vector<std::string> group_registry::names() const {
  const std::scoped_lock guard(state_->lock);
  std::vector<std::string> result;
  result.reserve(state_->groups.size());
  for (const auto& [name, entry] : state_->groups) result.push_back(name);
  return result;
}

group_route group_registry::between(int sender, int receiver, device where) const {
  const std::scoped_lock guard(state_->lock);
  group_route route;
  std::vector<std::string_view> holding_both;
  bool has_kind = false;
  bool has_sender = false;
  bool has_receiver = false;
  for (const auto& [name, entry] : state_->groups) {
    if (!entry.serves(where)) continue;
    const int from = entry.rank_of(sender);
    const int to = entry.rank_of(receiver);
    has_kind = true;
    has_sender = has_sender || from >= 0;
    has_receiver = has_receiver || to >= 0;
    if (from < 0 || to < 0) continue;
    route = {name, entry.group, from, to};
    holding_both.emplace_back(name);
  }
  if (holding_both.size() == 1) return route;

  const std::string_view kind = where.is_host() ? "host" : "CUDA";
  if (!holding_both.empty()) {
    raise_no_route(group_errc::several_groups,
                   R"(members {} and {} share {} groups for {} tensors: "{}")", sender, receiver,
                   holding_both.size(), kind, fmt::join(holding_both, R"(", ")"));
  }
  if (!has_kind) raise_no_route(group_errc::no_group, "there is no group for {} tensors", kind);
  if (!has_sender) {
    raise_no_route(group_errc::sender_missing,
                   "the sender, member {}, is in no group for {} tensors", sender, kind);
  }
  if (!has_receiver) {
    raise_no_route(group_errc::receiver_missing,
                   "the receiver, member {}, is in no group for {} tensors", receiver, kind);
  }
  raise_no_route(group_errc::no_group, "members {} and {} share no group for {} tensors", sender,
                 receiver, kind);
}

}  // namespace convene
