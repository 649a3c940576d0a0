#pragma once

// Starts composed operations. One may have a *fast path*: a function that is called under the lock,
// tries to do the whole operation without the coroutine, and returns a `fast_result`.

#include <functional>
#include <utility>

#include "comm/composed_op.hpp"

namespace convene::comm {

struct no_fast_path {
  fast_result operator()() const noexcept { return fast_result::needs_slow_path; }
};

template <class Make, class FastPath>
class fast_retry_of final : public fast_retry {
 public:
  fast_retry_of(Make&& make, const FastPath& fast_path) noexcept
      : make_(std::move(make)), fast_path_(fast_path) {}

  fast_result retry() override { return fast_path_(); }
  void take_slow_path(op_start&& start) override {
    composed_op::create(std::move(start)).run(make_);
  }

 private:
  Make make_;
  FastPath fast_path_;
};

/// From any thread: takes ownership of `call`, and runs it as a composed operation whose body is
/// `make(composed_op&)`, unless `fast_path` does all the work.
template <class Make, class FastPath = no_fast_path>
void start_composed(engine& loop, comm_state& comm, detail::comm_call& call,
                    const asio::cancellation_slot& slot, Make make, FastPath fast_path = {}) {
  loop.start(comm, call, slot, [make = std::move(make), fast_path](op_start&& start) mutable {
    engine& owner = start.engine;
    if (start.comm.closing || start.was_dropped())
      return composed_op::create(std::move(start)).refuse(std::ref(make));
    const auto& timeout = start.call.args.opts.timeout;
    // A call with no time to wait must still see the frames that have already arrived.
    if (timeout && timeout->count() <= 0) owner.links.drain();
    const fast_result outcome = fast_path();
    if (outcome == fast_result::done) return start.complete({});
    if (outcome == fast_result::needs_slow_path || timeout || !owner.is_clear())
      return composed_op::create(std::move(start)).run(make);
    std::unique_ptr<fast_retry> retry(
        new (owner.pool) fast_retry_of<Make, FastPath>(std::move(make), fast_path));
    owner.fast.take(std::move(start), std::move(retry));
  });
}

}  // namespace convene::comm
