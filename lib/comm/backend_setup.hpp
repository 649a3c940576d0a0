#pragma once

#include <cstdint>
#include <memory>

#include "backend/device_backend.hpp"
#include "comm/op_start.hpp"
#include "mesh/context.hpp"

namespace convene::comm {

class device_group;

/// Makes, and later destroys, one NCCL communicator: a whole group's, or that of this rank and one
/// peer. It runs under the engine's lock, as one internal call after another.
///
/// Each participant starts it when an operation of its own needs the communicator, so the first
/// step is where they meet. That step succeeds or fails on all of them alike. It is cancelled when
/// no operation waits any more, and tried again for as long as one does. The later steps run to
/// their end, and their failure aborts the group.
class backend_setup final : private internal_call {
 public:
  static constexpr int whole_group = -1;

  /// `other` is a rank of the group, or `whole_group`.
  backend_setup(device_group& owner, int other) noexcept;

  /// Starts the steps for nobody in particular, and never cancels them.
  void start();

  /// These count the operations that wait for the communicator.
  void add_waiter();
  void remove_waiter();

  bool is_eager() const noexcept { return is_eager_; }
  bool is_ready() const noexcept { return stage_ == stage::ready; }
  const error& failure() const noexcept { return failure_; }

  /// Whether the steps will now end without any further operation of a user's, on any rank.
  bool is_under_way() const noexcept;

  /// Destroys a communicator that `is_ready`, at a place in the GPU's order that the participants
  /// agree on in `closing`. If they cannot, the backend destroys it when the group is closed there.
  void tear_down(mesh::context& closing);
  bool is_tearing_down() const noexcept { return stage_ == stage::destroying; }

  /// Cancels the present step, if there is one and no other rank may have begun it.
  void cancel_step();

  const int peer;

 private:
  enum class stage : std::uint8_t { idle, loading, sharing_id, joining, ready, destroying, ended };

  void run(stage step, mesh::context& in);
  void set_deadline(core::time_point when);
  void on_end(const error& outcome) override;

  device_group& owner_;
  stage stage_ = stage::idle;
  bool is_eager_ = false;
  std::size_t waiters_ = 0;
  error failure_;
  backends::unique_id id_{};
  std::shared_ptr<void> hold_;  // The present step's `preparation::hold`.
};

}  // namespace convene::comm
