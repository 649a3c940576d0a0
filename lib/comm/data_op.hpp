#pragma once

#include "comm/comm_op.hpp"

namespace convene::comm {

/// How the data of a collective, a send or a receive is to move.
struct data_path {
  bool via_backend = false;
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< If it is on a GPU.
  int setup_steps = 0;             ///< How many steps of its group's `backend_setup` it waits for.
  bool sent_ahead = false;         ///< The fast path has sent its frames.
  bool bypass_cache = false;       ///< It writes part of a whole that is too large for the cache.
  mesh::stream* stream = nullptr;  ///< For a send or a receive that goes on one.
};

/// What a collective, a send and a receive have in common, whether the mesh or a backend moves
/// their data: they begin in the protocol, and may have to wait for their turn and for NCCL's
/// setup.
class data_op : public comm_op {
 public:
  void fail(const error& cause, fail_mode /*mode*/) override { fail_in_protocol(cause); }
  std::vector<int> waiting_for() override;
  std::string_view obstacle() const override;

 protected:
  data_op(op_start&& start, const data_path& path) noexcept;

  /// Takes the next sequence number. Returns whether the collective is admitted now. If not, it is
  /// made runnable when it is admitted or has failed.
  bool begin_collective(const mesh::signature& signature);
  bool is_admitted() const noexcept { return admitted_; }

  /// The operation may have failed on return.
  void begin_point_to_point(const mesh::signature& signature);

  /// Whether the setup lets it run. If not, it has failed, or is made runnable after the next step.
  bool is_set_up() { return setup_steps_ == 0 || passes_setup(); }

  void on_end() override;

 private:
  bool passes_setup();
  bool awaits_setup() const noexcept;

  const int setup_steps_;
  const bool via_backend_;
  bool admitted_ = false;
};

}  // namespace convene::comm
