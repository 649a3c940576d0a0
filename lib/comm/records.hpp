#pragma once

// What an engine keeps and works out for `counters` and `operation_record`.

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <convene/detail/operation.hpp>
#include <convene/observer.hpp>

#include "comm/comm_state.hpp"
#include "core/counter.hpp"

namespace convene::comm {

struct outcome_counts {
  void count_end(const error& outcome) noexcept {
    if (!outcome) return succeeded.add();
    failed.add();
    if (outcome == errc::cancelled) cancelled.add();
    if (outcome == errc::timed_out) timed_out.add();
  }

  core::counter started;
  core::counter succeeded;
  core::counter failed;
  core::counter cancelled;
  core::counter timed_out;
};

/// Runs users' operations on an engine without giving each an `op_state`, as a plan does.
class operation_source {
 public:
  /// From any thread, outside the engine's lock. It leaves `elapsed` to the caller.
  virtual void list_pending(std::vector<operation_record>& records, std::size_t most) = 0;

 protected:
  ~operation_source() = default;
};

/// An engine's operation sources. Any thread may use it.
class source_list {
 public:
  void add(std::weak_ptr<operation_source> source);
  std::vector<std::shared_ptr<operation_source>> present() const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<operation_source>> sources_;
};

/// Under the engine's lock: the sequence number that an operation of `kind` would take on `comm`.
inline std::optional<std::uint64_t> sequence_of(const comm_state& comm,
                                                detail::op_kind kind) noexcept {
  const bool takes_one = has_trait(kind, detail::op_trait::collective | detail::op_trait::has_prologue);
  return takes_one && comm.ctx != nullptr ? std::optional(comm.ctx->started) : std::nullopt;
}

// These fill in what is known at initiation. Any thread may call them.
operation_record describe(const comm_state& comm, std::string_view name);
operation_record describe(const comm_state& comm, const detail::operation& op);

/// Keeps the `most` items with the smallest keys, in order.
template <class T, class Key>
void keep_least(std::vector<T>& items, std::size_t most, Key key) {
  const auto kept = items.begin() + static_cast<std::ptrdiff_t>(std::min(most, items.size()));
  std::ranges::partial_sort(items, kept, {}, key);
  items.erase(kept, items.end());
}

}  // namespace convene::comm
