#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <convene/backend.hpp>
#include <convene/batch.hpp>
#include <convene/detail/op_args.hpp>

#include "backend/shared_order.hpp"
#include "core/clock.hpp"

namespace convene::detail {
class pending_state;
}

namespace convene::backends {

/// Converts a backend's kind to the `op_kind` with the same value, to look up its traits.
constexpr detail::op_kind op_kind_of(operation_kind kind) noexcept {
  return static_cast<detail::op_kind>(kind);
}

/// What an operation asks of a `device_backend`. The first three concern the communicator of the
/// operation's participants: see `comm::backend_setup`.
enum class device_action {
  load,     ///< Load the libraries and, on the lowest rank, make the communicator's id.
  init,     ///< Join the communicator that has that id.
  destroy,  ///< Destroy it, once the GPU has run all that was launched before.
  move_data,
  turn,  ///< Call `report_granted`, and let the user launch: see `nccl::turn`.
};

using unique_id = std::array<std::byte, 128>;

/// What a `device_backend` needs for one operation, besides its arguments.
struct preparation {
  explicit preparation(device_action what = device_action::move_data) noexcept : action(what) {}

  bool is_setup() const noexcept { return action <= device_action::destroy; }

  /// One buffer of an operation on scattered memory. All its pieces are launched together.
  struct piece {
    const void* in;
    void* out;
    std::size_t count;
    /// If set, the layout of `in`, or of `out` if the operation has no input.
    const detail::strided_layout* layout = nullptr;
  };

  const device_action action;
  std::vector<piece> pieces;            ///< If there are any, they replace the operation's buffers.
  std::vector<batch::entry> transfers;  ///< A batch, whose operation is a barrier.
  detail::buffer_layouts layouts;       ///< Those of the operation's buffers.
  error failure;                        ///< What `prepare` threw.
  std::shared_ptr<CUevent_st> input;    ///< Marks the input as ready. Null if `opts.after` does.
  std::weak_ptr<detail::pending_state> pending;  ///< Notified once the kernel is on its stream.
  mutable std::weak_ptr<void> task;              ///< The backend's own state, set by `start`.

  std::function<void()> on_granted;  ///< For a turn. It is called under the engine's lock.
  bool is_deferred = false;  ///< While it is set, the operation takes no place in the order.

  // For a step of a setup.
  unique_id* id = nullptr;  ///< `load` writes it, and `init` reads it.
  /// Expires once every participant has done the step. Freeing one GPU's memory can wait for the
  /// kernels of the process's other GPUs, so after a step that frees, none is launched until then.
  std::weak_ptr<void> hold;
};

/// The preparation of an operation that a `device_backend` was given. It lasts as long as `op`.
const preparation& preparation_of(const backend::operation& op) noexcept;

/// From any thread: tells the engine that the place of `op`, which is a turn, has come.
void report_granted(const backend::operation& op);

/// What keeps an operation's buffers in use.
enum class buffer_use {
  none,
  by_kernel,    ///< The operation's kernel, which may not have been launched yet.
  by_producer,  ///< The user's own GPU work, for which that kernel or an earlier one is waiting.
};

/// A backend for one rank's GPU. It is given only device tensors, and matches by order. A rank's
/// success counts only once all the participants have succeeded: see `agreement::confirm_done`.
class device_backend : public backend {
 public:
  /// Checks the buffers and records the input's event, on the initiating thread and before the
  /// engine's checks. It may run concurrently with any other call. Throwing fails the operation.
  virtual void prepare(const detail::op_args& args, int rank, preparation& result) = 0;

  /// Checks a composed operation's tensors as `prepare` does. Returns an event for what is now on
  /// the CUDA stream, or null if `opts.after` is set and no tensor has just been `allocated`.
  virtual std::shared_ptr<CUevent_st> prepare_tensors(std::span<const const_strided_view> tensors,
                                                      const options& opts, bool reduced,
                                                      bool allocated) = 0;

  /// Finishes the operations whose kernels have run. Returns whether it found any.
  virtual bool poll() = 0;
  virtual core::time_point next_poll() const = 0;

  /// Aborts the group `broken`, which will start nothing more. Other ranks may wait for the abort.
  virtual void abort(std::uint64_t broken) = 0;

  /// Says what still uses the buffers of an operation that has been started and has not finished.
  /// If it can, it makes their CUDA stream wait for the kernel, so that they may be freed at once.
  virtual buffer_use try_release_buffers(const operation& op, const preparation& prepared) = 0;

  /// Call before blocking until a cancelled operation of the group `broken` has finished. Kernels
  /// that hold it up for long are then aborted, since they may depend on the blocked thread. With
  /// `serves_world` that thread keeps this world's other groups going, so their kernels are spared.
  virtual void abort_blockers_later(std::uint64_t broken, bool serves_world) = 0;

  /// The order that all the worlds on its GPU share.
  virtual shared_order& order() = 0;
};

}  // namespace convene::backends
