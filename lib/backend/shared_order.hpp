#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

#include "core/list.hpp"

namespace convene::backends {

/// Merges the agreements of several worlds, which may run on different threads, into one order. The
/// worlds share a clock, and each sets a watermark: the earliest timestamp that it may yet start.
class shared_order {
 public:
  static constexpr std::uint64_t nothing = UINT64_MAX;  ///< The watermark of an idle world.

  /// One world's entry in the order. Its calls must not overlap.
  class registration : public core::hook<shared_order> {
   public:
    /// Equal timestamps are ordered by `world`, which all its ranks share. `waker` is called from
    /// any thread when `is_first` may have changed. Throws `exception` if the world is registered.
    registration(shared_order& order, std::uint64_t world, std::function<void()> waker);
    registration(const registration&) = delete;
    registration& operator=(const registration&) = delete;
    ~registration();

    /// Advances the clock by `step`, and returns a timestamp: the new time plus `offset`. It lowers
    /// the watermark to that timestamp under the same lock, so that no other world can overtake it.
    std::uint64_t propose(std::uint64_t step, std::uint64_t offset);

    /// Moves the clock forward to `time`, unless it is later already.
    void advance_clock(std::uint64_t time);

    /// Promises that this world will start no operation with an earlier timestamp.
    void set_watermark(std::uint64_t timestamp);

    /// Whether this world's watermark comes before those of all the others.
    bool is_first();

   private:
    void wake_others();

    shared_order& order_;
    const std::uint64_t world_;
    const std::function<void()> waker_;
    std::uint64_t watermark_ = nothing;
    bool waiting_ = false;  // `is_first` has returned false, and `waker_` has yet to be called.
  };

 private:
  std::mutex mutex_;
  std::uint64_t clock_ = 0;
  core::list<registration, shared_order> registrations_;
};

}  // namespace convene::backends
