#pragma once

#include <memory>
#include <optional>

#include <boost/intrusive/set.hpp>

#include <convene/detail/operation.hpp>

#include "core/clock.hpp"
#include "cpu/task.hpp"
#include "mesh/exchange.hpp"

namespace convene::comm {

struct job;
struct in_admission;
struct in_unscheduled;

/// Lets a cancellation slot reach a job. It is read and cleared under the engine's lock.
struct cancel_ticket {
  job* target = nullptr;
};

/// An operation in progress.
struct job
    : mesh::exchange,
      mesh::hook<in_admission>,
      mesh::hook<in_unscheduled>,
      boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
  job(detail::operation& op, std::shared_ptr<cancel_ticket> cancellation) noexcept
      : user(op), ticket(std::move(cancellation)) {}

  detail::op_kind kind() const noexcept { return user.args.kind; }

  friend bool operator<(const job& a, const job& b) noexcept { return a.due < b.due; }

  detail::operation& user;
  std::shared_ptr<cancel_ticket> ticket;

  std::chrono::nanoseconds timeout{};
  core::time_point deadline;
  core::time_point due;  ///< When to probe, and after that the deadline.

  // A collective's, once it has been admitted.
  std::optional<cpu::call> call;
  cpu::task algorithm;
};

/// Jobs by when it is due.
using job_schedule = boost::intrusive::multiset<job, boost::intrusive::constant_time_size<false>>;

}  // namespace convene::comm
