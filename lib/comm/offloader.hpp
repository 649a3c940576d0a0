#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <convene/detail/comm_call.hpp>

#include "backend/dispatcher.hpp"
#include "comm/comm_state.hpp"

namespace convene::comm {

class engine;

/// An engine's backend, if it has one: NCCL for device tensors, or a user's for all data.
class offloader {
 public:
  /// An operation that has been handed to the backend.
  struct work : backends::offloaded_op, core::hook<offloader> {
    using offloaded_op::offloaded_op;
  };

  explicit offloader(engine& owner) noexcept : engine_(owner) {}

  /// Opens the world in the backend. Throws `exception` if the backend refuses.
  void open(std::shared_ptr<backend> data_backend, std::function<void()> waker,
            bool has_local_peers);

  // Any thread may call these.

  /// Null unless device tensors go through NCCL.
  backends::device_backend* gpu() const noexcept { return gpu_.get(); }

  /// Set if the backend is a user's.
  const std::optional<std::string>& users_backend() const noexcept { return users_backend_; }

  /// On the initiating thread: checks and records the call's device buffers. Null if it has none.
  std::shared_ptr<const backends::preparation> prepare(const comm_state& comm,
                                                       detail::comm_call& call) const noexcept {
    return gpu_ ? prepare_for_gpu(comm, call) : nullptr;
  }

  // The rest is for use under the engine's lock.

  /// Whether there is a backend, and the links have yet to close.
  bool is_open() const noexcept { return dispatcher_ != nullptr; }
  backends::dispatcher& dispatcher() const noexcept { return *dispatcher_; }
  void close() noexcept { dispatcher_.reset(); }

  /// Whether an operation's data goes through the backend.
  bool takes(bool offloadable, const backends::preparation* prepared) const noexcept {
    return gpu_ ? prepared != nullptr : is_open() && offloadable;
  }

  /// Opens a new group in the backend, and starts its `backend_setup` if there is a GPU.
  void attach(comm_state& group);

  void begin(work& begun);

  /// Returns whether anything progressed.
  bool poll();

  /// Passes on to NCCL the aborts that the protocol has seen.
  void abort_broken_groups() {
    if (gpu_) abort_nccl_groups();
  }

  /// As `device_backend::abort_blockers_later`, for an operation on `comm`.
  void abort_blockers_later(const comm_state& comm) const {
    gpu_->abort_blockers_later(comm.root().id, !has_local_peers_);
  }

  /// The engine is stopping: cancels all work, since a wait for one may be queued behind another.
  void cancel_all();

  /// The engine has failed: cancels all work, and blocks until the backend has let go of it.
  void fail_all(const error& cause) noexcept;

 private:
  std::shared_ptr<const backends::preparation> prepare_for_gpu(
      const comm_state& comm, detail::comm_call& call) const noexcept;
  void abort_nccl_groups();

  engine& engine_;
  std::shared_ptr<backends::device_backend> gpu_;
  std::unique_ptr<backends::dispatcher> dispatcher_;
  std::unique_ptr<backends::group_handle> world_;  // Until the world is attached.
  std::optional<std::string> users_backend_;
  core::list<work, offloader> work_;
  bool has_local_peers_ = false;
};

}  // namespace convene::comm
