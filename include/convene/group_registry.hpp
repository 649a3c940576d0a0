#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <utility>
#include <vector>

#include <convene/communicator.hpp>
#include <convene/device.hpp>

namespace convene {

/// Why `group_registry::between` has no answer. Only groups that serve the device's kind count.
enum class group_errc {
  no_group = 1,      ///< There is no group at all, or each member is in one but none holds both.
  several_groups,    ///< More than one group holds both.
  sender_missing,    ///< There are groups, but the sender is in none, whether or not the other is.
  receiver_missing,  ///< The sender is in a group, but the receiver is in none.
};

const std::error_category& group_category() noexcept;

inline std::error_code make_error_code(group_errc code) noexcept {
  return {static_cast<int>(code), group_category()};
}

}  // namespace convene

template <>
struct std::is_error_code_enum<convene::group_errc> : std::true_type {};

namespace convene {

/// The tensors that a group is chosen for.
enum class device_kinds { host, cuda, both };

/// The group that joins two members, and their ranks in it.
struct group_route {
  std::string name;
  communicator group;
  int sender = -1;
  int receiver = -1;
};

/// Communicators by name, and by whom they join. Copies refer to the same registry, and any thread
/// may use it. It tells other ranks nothing, and keeps a group that has broken until it is removed.
class group_registry {
 public:
  static constexpr std::string_view default_name = "default";

  /// A new registry, with no groups.
  group_registry();

  // Moving copies, so that every handle has a registry.
  group_registry(const group_registry&) = default;
  group_registry& operator=(const group_registry&) = default;
  ~group_registry() = default;

  /// Keeps a handle to `group` under `name`, which is any text.
  ///
  /// `members` says who each rank is, for `between`. By default it is `group.members()`, the ranks
  /// in its world. Groups that were connected separately need numbers that hold across them all.
  /// `kinds` is by default `both` if the group has a `cuda_device()`, and otherwise `host`.
  ///
  /// Throws `exception` (`invalid_argument`) if the name is empty or taken, the handle is empty, or
  /// `members` is not one distinct number for each rank.
  void add(std::string_view name, communicator group, std::vector<int> members = {},
           std::optional<device_kinds> kinds = {}) const;
  void add(communicator group) const { add(default_name, std::move(group)); }

  /// The group of that name, or an empty handle.
  communicator find(std::string_view name = default_name) const;

  /// The group of that name. Throws `exception` (`invalid_argument`) if there is none.
  communicator at(std::string_view name = default_name) const;

  /// Frees the name and drops the registry's handle, which leaves the group only if it is the last.
  /// Returns whether there was such a group.
  bool remove(std::string_view name = default_name) const;

  /// In sorted order.
  std::vector<std::string> names() const;

  /// The one group that holds both members, which may be the same, and serves tensors of the kind
  /// of `where`, whatever its index. Throws `exception`, whose code is a `group_errc`.
  group_route between(int sender, int receiver, device where = {}) const;

 private:
  struct state;

  std::shared_ptr<state> state_;
};

}  // namespace convene
