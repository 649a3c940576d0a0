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

/// Owns an engine's backend, if it has one, and lists the operations that have been handed to it.
/// The backend is NCCL, which takes only device tensors, or a user's, which takes all data.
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

  /// Whether device tensors go through NCCL.
  bool has_gpu() const noexcept { return gpu_ != nullptr; }

  /// Whether other ranks of the world are in this process.
  bool has_local_peers() const noexcept { return has_local_peers_; }

  /// Returns the backend's name if the backend is a user's.
  const std::optional<std::string>& users_backend() const noexcept { return users_backend_; }

  /// On the initiating thread: checks the call's device buffers, and records its input's event.
  /// Returns null if it has no such buffers, or if memory runs out, which sets `call.result`.
  /// Requires `has_gpu`.
  std::shared_ptr<const backends::preparation> prepare(const comm_state& comm,
                                                       detail::comm_call& call) const noexcept;

  /// As `device_backend::prepare_tensors`, for a composed operation. Requires `has_gpu`.
  std::shared_ptr<CUevent_st> prepare_tensors(std::span<const const_strided_view> tensors,
                                              const options& opts, bool reduced,
                                              bool allocated) const {
    return gpu_->prepare_tensors(tensors, opts, reduced, allocated);
  }

  /// Returns `unsupported` if the backend cannot move a view on a GPU that has this layout. `name`
  /// describes the view.
  error check_on_gpu(const detail::strided_layout& layout, std::string_view name) const;

  // The rest is for use under the engine's lock.

  /// Whether there is a backend, and the links have yet to close.
  bool is_open() const noexcept { return dispatcher_ != nullptr; }
  backends::dispatcher& dispatcher() const noexcept { return *dispatcher_; }
  backends::device_backend& gpu() const noexcept { return *gpu_; }  ///< Requires `has_gpu`.
  void close() noexcept { dispatcher_.reset(); }

  /// Whether an operation's data goes through the backend.
  bool takes(bool offloadable, const backends::preparation* prepared) const noexcept {
    return gpu_ ? prepared != nullptr : is_open() && offloadable;
  }

  /// Opens a new group in the backend, and gives it a `device_group` if there is a GPU.
  void attach(comm_state& group);

  void begin(work& begun);

  /// Starts at most one agreed operation, and collects finished ones. Returns true on any progress.
  bool poll();

  /// Passes on to NCCL the aborts that the protocol has seen.
  void abort_broken_groups() {
    if (gpu_) abort_nccl_groups();
  }

  /// As `device_backend::abort_blockers_later`, for an operation on `comm`.
  void abort_blockers_later(const comm_state& comm) const {
    gpu_->abort_blockers_later(comm.root().id, !has_local_peers_);
  }

  /// Called when the engine stops. Cancels all work without waiting, since a wait for one operation
  /// could block behind another that has not been cancelled.
  void cancel_all();

  /// Called when the engine has failed. Cancels all work, and blocks until the buffers are free.
  void fail_all(const error& cause) noexcept;

 private:
  void abort_nccl_groups();

  engine& engine_;
  std::shared_ptr<backends::device_backend> gpu_;
  std::unique_ptr<backends::dispatcher> dispatcher_;
  std::unique_ptr<backends::group_handle> world_;  // Held from `open` until the first `attach`.
  std::optional<std::string> users_backend_;
  core::list<work, offloader> work_;
  bool has_local_peers_ = false;
};

}  // namespace convene::comm
