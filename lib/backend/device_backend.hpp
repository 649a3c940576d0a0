#pragma once

#include <memory>
#include <span>
#include <vector>

#include <convene/backend.hpp>
#include <convene/detail/op_args.hpp>

#include "backend/shared_order.hpp"
#include "core/clock.hpp"

namespace convene::detail {
class pending_state;
}

namespace convene::backends {

/// What a `device_backend` needs for one operation, besides its arguments.
struct preparation {
  /// A group begins with two barriers, whose `out` holds `group_key_bytes`. The engine gives every
  /// rank's second what rank 0's first has put there.
  enum class purpose { data, unique_id, init_rank };
  static constexpr std::size_t group_key_bytes = 128;

  explicit preparation(purpose what = purpose::data) noexcept : is_for(what) {}

  /// Of an operation on scattered memory: it is carried out on each of these, as one.
  struct piece {
    const void* in;
    void* out;
    std::size_t count;
  };

  const purpose is_for;
  std::vector<piece> pieces;
  error failure;
  std::shared_ptr<CUevent_st> input;           ///< Recorded at initiation, unless the user has one.
  std::weak_ptr<detail::pending_state> eager;  ///< To be told when it is on the GPU's queue.
  mutable std::weak_ptr<void> task;            ///< The backend's own, once it has been started.
};

/// Of an operation that a `device_backend` has been given. It lasts as long as `op`.
const preparation& preparation_of(const backend::operation& op) noexcept;

/// What keeps an operation's buffers in use.
enum class buffer_use {
  none,
  by_kernel,    ///< Or by the way to its launch.
  by_producer,  ///< The user's own work, which its kernel or an earlier one is waiting for.
};

/// A backend for one rank's GPU. It is given only device tensors, and relies on order. A rank's
/// success counts only once all the participants have had theirs: see `agreement::vouch`.
class device_backend : public backend {
 public:
  /// On the initiating thread, before the arguments have been checked. It may overlap any call.
  /// Throwing refuses the operation.
  virtual void prepare(const detail::op_args& args, int rank, preparation& result) = 0;

  /// The same checks, for the tensors of an errand. Gives an event for what is now on the stream,
  /// or null if `opts.after` will do; which it will not if any has just been `allocated`.
  virtual std::shared_ptr<CUevent_st> prepare_tensors(std::span<const const_tensor_view> tensors,
                                                      const options& opts, bool reduced,
                                                      bool allocated) = 0;

  /// Looks for what has finished. Returns whether it found anything.
  virtual bool poll() = 0;
  virtual core::time_point next_poll() const = 0;

  /// Nothing more will be started in that group, and other ranks may need this one to let go.
  virtual void abort(std::uint64_t broken) = 0;

  /// For an operation that has been started and has not finished. It gives the buffers back in the
  /// order of their stream, if it can.
  virtual buffer_use reclaim(const operation& op, const preparation& prepared) = 0;

  /// The caller is about to block until a cancelled operation of that group has finished.
  /// `serves_world`: meanwhile it goes on with all that this world's other groups need of it.
  virtual void expedite(std::uint64_t broken, bool serves_world) = 0;

  /// That of all the worlds on its GPU.
  virtual shared_order& order() = 0;
};

}  // namespace convene::backends
