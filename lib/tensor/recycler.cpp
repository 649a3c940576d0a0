#include "tensor/recycler.hpp"

#include <algorithm>

#include "tensor/memory.hpp"

namespace convene::kernels {

tensor recycler::take(dtype type, const shape& extents) {
  const std::size_t bytes = extents.elements() * size_of(type);
  if (bytes < worthwhile_bytes) return uninitialised(type, extents);
  tensor block = find_spare(bytes);
  if (block.size_bytes() < bytes) block = uninitialised(dtype::uint8, shape(bytes));
  void* const data = block.data();
  auto on_release = [owned = std::move(block), weak = weak_from_this()](void* /*data*/) mutable {
    if (const std::shared_ptr<recycler> self = weak.lock()) self->recycle(owned);
  };
  return {tensor_view(data, type, extents), std::shared_ptr<void>(data, std::move(on_release))};
}

/// Takes the newest spare whose size is between `bytes` and twice that. If none fits, it returns an
/// empty tensor and frees the oldest spare, so that there are never more blocks than were in use at
/// the same time.
tensor recycler::find_spare(std::size_t bytes) {
  tensor unfit;  // Declared before the lock, so that it is freed after unlocking.
  const std::lock_guard lock(mutex_);
  if (spares_.empty()) return {};
  const auto fit = std::find_if(spares_.rbegin(), spares_.rend(), [bytes](const tensor& spare) {
    return spare.size_bytes() >= bytes && spare.size_bytes() / 2 <= bytes;
  });
  const bool fits = fit != spares_.rend();
  const auto chosen = fits ? std::prev(fit.base()) : spares_.begin();
  tensor found;
  (fits ? found : unfit) = std::move(*chosen);
  spares_.erase(chosen);
  return found;
}

void recycler::recycle(tensor& block) noexcept {
  const std::lock_guard lock(mutex_);
  if (spares_.size() < max_spares) spares_.push_back(std::move(block));
}

}  // namespace convene::kernels
