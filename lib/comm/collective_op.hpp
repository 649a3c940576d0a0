#pragma once

#include <optional>

#include "comm/data_op.hpp"
#include "cpu/call.hpp"
#include "cpu/one_step.hpp"

namespace convene::comm {

/// A collective that one of the CPU's algorithms carries out over the mesh.
class collective_op : public data_op {
 public:
  collective_op(op_start&& start, const data_path& path) noexcept
      : data_op(std::move(start), path) {}

  virtual void start(const mesh::signature& signature) {
    if (begin_collective(signature)) run();
  }

  void advance() override;

 protected:
  /// Returns the arguments that the algorithm runs on. If an override returns a member, the derived
  /// class's destructor must call `destroy_algorithm`, since the algorithm refers to that member.
  virtual const detail::op_args& algorithm_args() const noexcept { return call.args; }

  void destroy_algorithm() noexcept { algorithm_ = {}; }

 private:
  enum class stage : std::uint8_t { waiting, one_step, coroutine };

  bool is_running() const noexcept override { return stage_ != stage::waiting; }
  void run();
  void start_coroutine();
  void fail_with(const std::exception_ptr& thrown);

  stage stage_ = stage::waiting;  // It waits until it is admitted, set up and packed.
  cpu::one_step one_step_;
  std::optional<cpu::call> cpu_call_;
  cpu::task algorithm_;
};

}  // namespace convene::comm
