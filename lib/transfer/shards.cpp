#include <array>

#include <convene/reshard.hpp>

#include "tensor/checks.hpp"
#include "transfer/access.hpp"

namespace convene {
namespace {

bool lies_within(const detail::shard& s) noexcept {
  const shape& local = s.local.shape();
  if (local.dimensions() != s.global.dimensions() || local.dimensions() != s.offset.dimensions())
    return false;
  for (std::size_t d = 0; d < local.dimensions(); ++d) {
    if (s.offset[d] + local[d] > s.global[d]) return false;
  }
  return true;
}

error check_shard(const detail::shard& s, const std::vector<detail::shard>& others) {
  const const_strided_view& local = s.local;
  if (s.name.size() > manifest::max_name_bytes) {
    return core::failure(errc::limit_exceeded, "a name may have only {} bytes",
                         manifest::max_name_bytes);
  }
  if (others.size() == manifest::max_tensors)
    return core::failure(errc::limit_exceeded, "there may be only {} boxes", manifest::max_tensors);
  if (error e = kernels::check_memory(local.data(), local.size(), local.dtype(), "box")) return e;
  if (!lies_within(s)) {
    return core::failure(errc::invalid_argument,
                         "a box of shape {} at offset {} is not within the global shape {}",
                         to_string(local.shape()), to_string(s.offset), to_string(s.global));
  }
  const bool on_gpu = local.device().is_cuda();
  if (others.empty() || others.front().local.device().is_cuda() == on_gpu) return {};
  return core::failure(errc::invalid_argument, "the box is {}, but the others are {}",
                       transfer::name_place(on_gpu), transfer::name_place(!on_gpu));
}

}  // namespace

shards& shards::add(detail::shard box) {
  if (const error fault = check_shard(box, *boxes_))
    throw exception(core::within("add " + transfer::quote(box.name), fault));
  bytes_ += boxes_.edit().emplace_back(std::move(box)).local.size_bytes();
  return *this;
}

shape shards::origin_of(const shape& extents) {
  constexpr std::array<std::size_t, shape::max_dimensions> zeros{};
  return shape(std::span(zeros).first(extents.dimensions()));
}

}  // namespace convene
