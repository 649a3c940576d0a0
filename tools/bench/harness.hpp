#pragma once

// The timing harness, which is the same for convene and for the libraries it is compared with.

#include <chrono>
#include <functional>
#include <span>
#include <stdexcept>

#include "plan.hpp"
#include "workload.hpp"

namespace convene::bench {

using clock = std::chrono::steady_clock;

inline double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>(clock::now() - start).count();
}

/// One rank of the library being measured.
class contender {
 public:
  virtual ~contender() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// After a barrier, does the operation `times` times, with roots in turn from `first_root`.
  /// Returns the seconds that they took here.
  virtual double time(const workload& w, int times, int first_root) = 0;

  /// As `time`, but each workload is a request that does `times` all-reduces, one after another.
  /// The requests run at once, and each has a communicator that outlasts this call.
  virtual double serve(std::span<const workload> /*requests*/, int /*times*/) {
    throw std::invalid_argument("this library cannot run several requests at once");
  }

  /// Allocates a buffer when `plan::allocate` is set.
  virtual tensor allocate(dtype type, const shape& extents) { return {type, extents}; }

  /// The greatest `value` of any rank.
  virtual double greatest(double value) = 0;
};

/// Whether the plan is one that the other libraries' contenders can carry out.
inline bool suits_peers(const plan& p) {
  return p.type == dtype::float32 && p.reduction == reduce_op::sum && !p.in_place_too &&
         !p.allocate && p.instead == study::none;
}

/// The exit status of a contender that cannot carry out the plan.
inline constexpr int unsupported_status = 3;

/// Carries out the plan, and returns the exit status.
int measure(const plan& p, contender& library);

/// Parses the arguments, calls `body`, and turns its exceptions into a message and an exit status.
int run_main(int argc, char** argv, const std::function<int(const plan&)>& body);

}  // namespace convene::bench
