#pragma once

#include "comm/comm_op.hpp"

namespace convene::comm {

/// How the data of a collective, a send or a receive is to move.
struct data_path {
  bool via_backend = false;
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< If it is on a GPU.
  int setup_steps = 0;        ///< How many steps of the group's `backend_setup` must come first.
  bool sent_ahead = false;    ///< The fast path has already sent the operation's frames.
  bool bypass_cache = false;  ///< The output is part of a whole that is too large to cache.
  mesh::stream* stream = nullptr;  ///< Set for a send or a receive on a stream.
};

/// The base of collectives, sends and receives, whether the mesh or a backend moves their data.
///
/// A derived class's `start` calls `begin_collective` or `begin_point_to_point`. A collective may
/// move data only once `is_admitted`, since only so many run at once on a communicator. An
/// operation with `setup_steps` must also wait until `is_set_up`. Either wait ends in a call of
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
  bool is_admitted() const noexcept { return admitted_; }

  /// Begins a send or a receive in the protocol, which may set `failure` at once.
  void begin_point_to_point(const mesh::signature& signature);

  /// Returns true if the group's `backend_setup` lets the operation run. If not, either the
  /// operation has failed with the setup's error, or `advance` is called after the next step.
  bool is_set_up() { return setup_steps_ == 0 || passes_setup(); }

  /// Admits the next queued collective in this one's place. An override must call it.
  void on_end() override;

 private:
  bool passes_setup();
  bool awaits_setup() const noexcept;

  const int setup_steps_;
  const bool via_backend_;
  bool admitted_ = false;
};

}  // namespace convene::comm
