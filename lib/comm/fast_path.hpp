#pragma once

// A fast path does a composed operation's work without starting its coroutine, when nothing is in
// the way. It is a function of the `mesh::protocol`, and runs under the engine's lock.

#include <utility>

#include "comm/composed_op.hpp"

namespace convene::comm {

enum class fast_result {
  done,
  needs_frames,  ///< Try again when some have arrived, or take the slow path.
  needs_slow_path,
};

struct no_fast_path {
  fast_result operator()(mesh::protocol& /*protocol*/) const noexcept {
    return fast_result::needs_slow_path;
  }
};

/// A composed operation that has yet to begin, since its fast path returned `needs_frames`.
class fast_path_op {
 public:
  virtual fast_result retry(mesh::protocol& protocol) = 0;
  virtual composed_op::task operator()(composed_op& op) = 0;
  virtual void destroy(core::pool& source) noexcept = 0;

 protected:
  ~fast_path_op() = default;
};

template <class Make, class FastPath>
class fast_path_op_of final : public fast_path_op {
 public:
  fast_path_op_of(Make&& make, const FastPath& fast_path) noexcept
      : make_(std::move(make)), fast_path_(fast_path) {}

  fast_result retry(mesh::protocol& protocol) override { return fast_path_(protocol); }
  composed_op::task operator()(composed_op& op) override { return make_(op); }
  void destroy(core::pool& source) noexcept override { source.destroy(*this); }

 private:
  Make make_;
  FastPath fast_path_;
};

}  // namespace convene::comm
