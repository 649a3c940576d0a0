#pragma once

#include "comm/comm_op.hpp"
#include "comm/staging.hpp"

namespace convene::comm {

class backend_setup;

/// How the data of a collective, a send or a receive is to move.
struct data_path {
  bool via_backend = false;
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< If it is on a GPU.
  bool needs_setup = false;        ///< It waits for what `device_group::setup_for` returns.
  bool sent_ahead = false;         ///< The fast path has already sent the operation's frames.
  bool bypass_cache = false;       ///< The output is part of a whole that is too large to cache.
  mesh::stream* stream = nullptr;  ///< Set for a send or a receive on a stream.
  /// If set, the operation runs here and not in its communicator's context, and is always admitted.
  mesh::context* context = nullptr;
};

/// The base of collectives, sends and receives, whether the mesh or a backend moves their data.
///
/// A derived class's `start` calls `begin_collective` or `begin_point_to_point`. A collective may
/// move data only once `is_admitted`, since only so many run at once on a communicator. An
/// operation that `needs_setup` must also wait until `is_set_up`. Either wait ends in a call of
/// `advance`, which must first check for a null `ctx`, since the operation may have failed instead.
class data_op : public comm_op {
 public:
  void fail(const error& cause, fail_mode /*mode*/) override { fail_in_protocol(cause); }
  std::vector<int> waiting_for() override;
  std::string_view obstacle() const override;

 protected:
  data_op(op_start&& start, const data_path& path) noexcept;

  /// Takes the communicator's next sequence number. Returns true if the collective is admitted now.
  /// Otherwise `advance` is called when it is admitted or has failed.
  bool begin_collective(const mesh::signature& signature);
  bool is_admitted() const noexcept { return admitted_ || context_ != nullptr; }

  /// Begins a send or a receive in the protocol, which may set `failure` at once.
  void begin_point_to_point(const mesh::signature& signature);

  /// Returns true if no `backend_setup` holds up the operation. If one does, either the
  /// operation has failed with the setup's error, or `advance` is called after the next step.
  bool is_set_up() { return !needs_setup_ || passes_setup(); }

  /// For what needs contiguous host buffers: `is_packed` must be true before the data moves, and
  /// `is_unpacked` before the operation succeeds. Each copies a bounded part. If it returns false,
  /// `advance` is called again.
  bool is_packed() { return (!staging_ && !call.args.extras->layouts.any()) || packs_the_rest(); }
  bool is_unpacked() noexcept { return !staging_ || unpacks_the_rest(); }

  /// Replaces `any_rank` in the arguments with the sender. Returns false if none has matched yet.
  bool knows_peer() noexcept;

  /// Admits the next queued collective in this one's place. An override must call it.
  void on_end() override;

 private:
  mesh::context& own_context() const noexcept {
    return context_ != nullptr ? *context_ : *comm.ctx;
  }
  bool has_taken_effect() const noexcept override;
  bool packs_the_rest();
  bool unpacks_the_rest() noexcept;
  bool passes_setup();
  void wait_for(backend_setup* setup);
  bool awaits_nccl() const noexcept;

  mesh::context* const context_;
  backend_setup* setup_ = nullptr;  // The one that counts this operation as a waiter.
  std::unique_ptr<staging> staging_;
  bool needs_setup_;
  const bool via_backend_;
  bool admitted_ = false;
};

}  // namespace convene::comm
