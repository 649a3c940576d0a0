#include "backend/shared_order.hpp"

#include <algorithm>
#include <utility>

#include "core/failure.hpp"

namespace convene::backends {

shared_order::registration::registration(shared_order& order, std::uint64_t world,
                                         std::function<void()> waker)
    : order_(order), world_(world), waker_(std::move(waker)) {
  const std::lock_guard lock(order_.mutex_);
  if (std::ranges::find(order_.registrations_, world, &registration::world_) !=
      order_.registrations_.end())
    core::raise(errc::invalid_argument, "two ranks of the world have the same GPU in this process");
  order_.registrations_.push_back(*this);
}

shared_order::registration::~registration() {
  const std::lock_guard lock(order_.mutex_);
  unlink();
  wake_others();
}

std::uint64_t shared_order::registration::propose(std::uint64_t step, std::uint64_t offset) {
  const std::lock_guard lock(order_.mutex_);
  order_.clock_ += step;
  watermark_ = std::min(watermark_, order_.clock_ + offset);
  return order_.clock_ + offset;
}

void shared_order::registration::advance_clock(std::uint64_t time) {
  const std::lock_guard lock(order_.mutex_);
  order_.clock_ = std::max(order_.clock_, time);
}

void shared_order::registration::set_watermark(std::uint64_t timestamp) {
  if (timestamp == watermark_) return;  // Needs no lock: only this registration writes it.
  const std::lock_guard lock(order_.mutex_);
  watermark_ = timestamp;
  wake_others();
}

bool shared_order::registration::is_first() {
  const std::lock_guard lock(order_.mutex_);
  waiting_ = std::ranges::any_of(order_.registrations_, [this](const registration& other) {
    return std::pair(other.watermark_, other.world_) < std::pair(watermark_, world_);
  });
  return !waiting_;
}

void shared_order::registration::wake_others() {
  for (registration& other : order_.registrations_) {
    if (&other != this && std::exchange(other.waiting_, false)) other.waker_();
  }
}

}  // namespace convene::backends
