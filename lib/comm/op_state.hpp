#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include <convene/detail/operation.hpp>

#include "comm/comm_state.hpp"
#include "comm/composed_op.hpp"
#include "comm/split.hpp"
#include "core/clock.hpp"
#include "cpu/call.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

struct in_engine;
struct in_awaiting_deadline;

/// Lets a cancellation slot reach its operation.
struct cancel_state {
  op_state* target = nullptr;  ///< Guarded by the engine's lock.

  /// Held during an upcall, since dropping the `pending` may destroy the user's function.
  std::recursive_mutex upcall_mutex;
  bool dropped = false;
};

/// What only `split`, `shrink` and `close` need.
struct op_extras {
  mesh::context* formed = nullptr;     ///< Of a split or a shrink.
  std::optional<split_table> table;    ///< Of a split.
  std::shared_ptr<comm_state> closed;  ///< A close may outlast everything else that refers to it.
  mesh::control_mark last_frames;      ///< What a close waits for, once it has left.
  core::time_point linger_until;       ///< When a close stops waiting for control frames.
};

/// An operation in progress.
struct op_state : mesh::operation,
                  mesh::hook<in_engine>,
                  mesh::hook<in_comm>,
                  mesh::hook<in_awaiting_deadline>,
                  core::sorted_hook {
  op_state(comm_state& owner, detail::operation& op, std::shared_ptr<cancel_state> cancel) noexcept
      : comm(owner), user(op), cancellation(std::move(cancel)) {}

  detail::op_kind kind() const noexcept { return user.args.kind; }
  int rank() const noexcept { return comm.ranks->rank(); }
  bool is_users() const noexcept { return as_sub_op == nullptr && !user.args.internal; }
  bool awaits_setup() const noexcept {
    return setup_needed > 0 && comm.root().setup->steps_done < setup_needed;
  }

  friend bool operator<(const op_state& a, const op_state& b) noexcept { return a.due < b.due; }

  comm_state& comm;
  detail::operation& user;
  std::shared_ptr<cancel_state> cancellation;
  std::unique_ptr<op_extras> extras;
  composed_op* composed = nullptr;  ///< Null for a plain operation.
  sub_op* as_sub_op = nullptr;      ///< Null unless a composed operation has started it.

  bool needs_backend = false;  ///< A backend is to carry it out.
  std::unique_ptr<backends::offloaded_op> offloaded;
  std::shared_ptr<const backends::preparation> prepared;  ///< For a GPU, until it is offloaded.
  int setup_needed = 0;   ///< How many steps of its group's `gpu_setup` it waits for.
  bool is_setup = false;  ///< It is itself a step of `gpu_setup`, the next after those.

  /// Its sequence number among its communicator's collectives, for its `operation_record`.
  std::optional<std::uint64_t> collective_number;
  core::time_point began;  ///< When it got its deadline.
  std::chrono::nanoseconds timeout{};
  core::time_point deadline;
  core::time_point due;  ///< When to send status queries, and after that the deadline.

  // Only for a collective.
  bool admitted = false;
  std::optional<cpu::call> call;
  cpu::task algorithm;
};

}  // namespace convene::comm
