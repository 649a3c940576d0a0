#include "backend/shared_order.hpp"

#include <algorithm>
#include <utility>

#include "core/failure.hpp"

namespace convene::backends {

shared_order::seat::seat(shared_order& order, std::uint64_t world, std::function<void()> waker)
    : order_(order), world_(world), waker_(std::move(waker)) {
  const std::lock_guard lock(order_.mutex_);
  if (std::ranges::find(order_.seats_, world, &seat::world_) != order_.seats_.end())
    core::raise(errc::invalid_argument, "two ranks of the world have the same GPU in this process");
  order_.seats_.push_back(*this);
}

shared_order::seat::~seat() {
  const std::lock_guard lock(order_.mutex_);
  unlink();
  wake_others();
}

std::uint64_t shared_order::seat::propose(std::uint64_t step, std::uint64_t offset) {
  const std::lock_guard lock(order_.mutex_);
  order_.clock_ += step;
  earliest_ = std::min(earliest_, order_.clock_ + offset);
  return order_.clock_ + offset;
}

void shared_order::seat::witness(std::uint64_t time) {
  const std::lock_guard lock(order_.mutex_);
  order_.clock_ = std::max(order_.clock_, time);
}

void shared_order::seat::show(std::uint64_t place) {
  if (place == earliest_) return;  // Only this seat's calls change it.
  const std::lock_guard lock(order_.mutex_);
  earliest_ = place;
  wake_others();
}

bool shared_order::seat::has_turn() {
  const std::lock_guard lock(order_.mutex_);
  waiting_ = std::ranges::any_of(order_.seats_, [this](const seat& other) {
    return std::pair(other.earliest_, other.world_) < std::pair(earliest_, world_);
  });
  return !waiting_;
}

void shared_order::seat::wake_others() {
  for (seat& other : order_.seats_) {
    if (&other != this && std::exchange(other.waiting_, false)) other.waker_();
  }
}

}  // namespace convene::backends
