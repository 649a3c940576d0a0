#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

#include "core/list.hpp"

namespace convene::backends {

/// Makes one order of the agreements of several worlds, which may run on different threads. They
/// share a clock, and each shows the others the earliest place that it may yet start something at.
class shared_order {
 public:
  static constexpr std::uint64_t nothing = UINT64_MAX;

  /// One agreement's part. Its calls do not overlap.
  class registration : public core::hook<shared_order> {
   public:
    /// Equal places go by `world`, which is the same on all its ranks. `waker` is called from any
    /// thread when `has_turn` is worth asking again. Throws `exception` if the world has a seat.
    registration(shared_order& order, std::uint64_t world, std::function<void()> waker);
    registration(const registration&) = delete;
    registration& operator=(const registration&) = delete;
    ~registration();

    /// Advances the clock by `step`, and returns a place: its time plus `offset`.
    std::uint64_t propose(std::uint64_t step, std::uint64_t offset);

    /// Moves the clock on to `time`.
    void advance_clock(std::uint64_t time);

    /// Nothing of this world will be started before `place`.
    void set_watermark(std::uint64_t place);

    /// Whether no other world can come before what this one shows.
    bool is_first();

   private:
    void wake_others();

    shared_order& order_;
    const std::uint64_t world_;
    const std::function<void()> waker_;
    std::uint64_t watermark_ = nothing;
    bool waiting_ = false;
  };

 private:
  std::mutex mutex_;
  std::uint64_t clock_ = 0;
  core::list<registration, shared_order> registrations_;
};

}  // namespace convene::backends
