#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include <convene/detail/operation.hpp>

#include "comm/errand.hpp"
#include "comm/session.hpp"
#include "comm/split.hpp"
#include "core/clock.hpp"
#include "cpu/call.hpp"
#include "mesh/node.hpp"

namespace convene::comm {

struct in_engine;
struct in_unscheduled;

/// Lets a cancellation slot reach a job.
struct cancel_ticket {
  job* target = nullptr;  ///< Guarded by the engine's lock.

  /// Held while an errand calls a user's function, which a dropped `pending` may take with it.
  std::recursive_mutex calling_out;
  bool abandoned = false;
};

/// What only the rarer kinds of job need.
struct job_extras {
  mesh::lane* formed = nullptr;      ///< Of a split or a shrink.
  std::optional<split_table> table;  ///< Of a split.
  std::shared_ptr<session> closed;   ///< A close may outlast everything else that refers to it.
  mesh::notice_mark goodbyes;        ///< What a close waits for, once it has left.
  core::time_point gives_up;         ///< When it stops waiting for mere notices.
};

/// An operation in progress.
struct job : mesh::exchange,
             mesh::hook<in_engine>,
             mesh::hook<in_session>,
             mesh::hook<in_unscheduled>,
             core::sorted_hook {
  job(session& s, detail::operation& op, std::shared_ptr<cancel_ticket> cancellation) noexcept
      : owner(s), user(op), ticket(std::move(cancellation)) {}

  detail::op_kind kind() const noexcept { return user.args.kind; }
  int rank() const noexcept { return owner.ranks->rank(); }
  bool is_users() const noexcept { return as_step == nullptr && !user.args.unseen; }
  bool awaits_setup() const noexcept {
    return setup_needed > 0 && owner.root().setup->steps_done < setup_needed;
  }

  friend bool operator<(const job& a, const job& b) noexcept { return a.due < b.due; }

  session& owner;
  detail::operation& user;
  std::shared_ptr<cancel_ticket> ticket;
  std::unique_ptr<job_extras> extras;
  errand* task = nullptr;   ///< If it is one.
  step* as_step = nullptr;  ///< If an errand has started it.

  bool delegated = false;  ///< A backend is to carry it out.
  std::unique_ptr<backends::assignment> assigned;
  std::shared_ptr<const backends::preparation> prepared;  ///< For a GPU, until it is assigned.
  int setup_needed = 0;   ///< How many steps of its group's `gpu_setup` it waits for.
  bool is_setup = false;  ///< It is the step after those.

  std::optional<std::uint64_t> place;  ///< Among its communicator's collectives, for its record.
  core::time_point began;              ///< When it got its deadline.
  std::chrono::nanoseconds timeout{};
  core::time_point deadline;
  core::time_point due;  ///< When to probe, and after that the deadline.

  // A collective's.
  bool admitted = false;
  std::optional<cpu::call> call;
  cpu::task algorithm;
};

}  // namespace convene::comm
