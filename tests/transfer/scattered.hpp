#pragma once

#include "support/layouts.hpp"
#include "transfer/samples.hpp"

namespace convene::test {

/// A random view in a tensor of its own, where the scenario's tensors are.
class scattered {
 public:
  /// With no `elements`, the view holds the same bytes as its gaps. On a GPU a large view keeps
  /// its rows, since each of its elements might otherwise take a copy of its own.
  scattered(const communicator& world, dtype type, const shape& extents, std::uint64_t seed,
            const bytes& elements = {})
      : layout_(type, extents, seed, seed % 2 == 0 || (staging_on_gpu && extents.elements() > 500)),
        storage_(placed(home_of(world),
                        tensor_of(layout_.image(elements), type, layout_.storage_shape()))),
        view_(layout_.cut_from(storage_)) {}

  const strided_view& view() const { return view_; }

  /// Whether the view has `elements`, and nothing else has been written.
  bool has(const bytes& elements) const { return storage() == layout_.image(elements); }
  bool spares_gaps() const { return layout_.spares_gaps(storage()); }

 private:
  bytes storage() const {
    bytes all(storage_.size_bytes());
    if (all.empty()) return all;
    if (storage_.device().is_host()) std::memcpy(all.data(), storage_.data(), all.size());
    if (storage_.device().is_cuda()) download(all, storage_);
    return all;
  }

  random_layout layout_;
  tensor storage_;
  strided_view view_;
};

/// A seed that differs with `round` and with the rank.
inline std::uint64_t seed_on(int rank, std::uint64_t round) {
  return mix(round * 1024 + static_cast<std::uint64_t>(rank));
}

}  // namespace convene::test
