#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <convene/communicator.hpp>

#include "comm/world.hpp"
#include "elastic/caller.hpp"

namespace convene::elastic {

/// One member's part in making a world of two groups, after the prologue of its `admit` or `join`.
/// Members talk only within their old group, on its private lane, and the two roots talk to each
/// other. So every rank of the new world takes the same steps; docs/design.md lists them.
///
/// Use it only on `strand`.
class merger {
 public:
  /// `lane` is the operation's private lane. On the root, `given.request` must be unanswered.
  merger(const asio::any_io_executor& strand, communicator lane, detail::join_args given);

  const asio::any_io_executor& strand() const noexcept { return tasks_.executor(); }

  /// Returns the new world, or throws `exception`. The caller must then abort the lane, which is
  /// how the other members learn of the failure.
  asio::awaitable<communicator> run();

  /// Makes `run` fail with `cause`: at once, or soon if this rank has voted and may yet succeed.
  void interrupt(const error& cause);

 private:
  /// What a root tells its members.
  struct plan {
    int first_rank = 0;  // The new rank of this group's rank 0.
    int size = 0;
    std::uint64_t epoch = 0;
    security_kind security{};
    std::uint64_t id = 0;
    std::string secret;
    std::string address;  // For a member that does not know where other hosts reach it.
  };

  asio::awaitable<void> form();
  asio::awaitable<void> meet_other_root();
  asio::awaitable<void> share_plan();
  asio::awaitable<void> link();
  asio::awaitable<void> vote();
  asio::awaitable<std::vector<std::string>> exchange(std::string record);
  asio::awaitable<void> on_lane(detail::op_args args);
  asio::awaitable<void> watch_lane();
  asio::awaitable<void> read_other_root();
  asio::awaitable<void> report_calling();
  asio::awaitable<void> give_up_later(error cause);

  plan make_plan();
  std::optional<asio::ip::address> own_address() const;
  void note_failure(const error& cause);
  error explain(const error& outcome) const;
  bool admits() const noexcept { return given_.kind == detail::op_kind::admit; }
  bool is_root() const noexcept { return lane_.rank() == given_.root; }

  const communicator lane_;
  const detail::join_args given_;
  const comm::world_origin& origin_;
  core::scope tasks_;
  config settings_;  // The new world's.
  plan plan_;

  // Only on a root.
  std::optional<caller> caller_;
  std::optional<other_root> other_;
  std::vector<std::string> their_records_;  // The bodies that `exchange` has yet to take.
  core::notifier records_came_;

  std::optional<link::wireup> wireup_;
  communicator world_;
  bool is_voting_ = false;
  error failure_;  // The first that has come from the user, the lane or the other root.
};

}  // namespace convene::elastic
