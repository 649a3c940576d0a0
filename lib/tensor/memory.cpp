#include "tensor/memory.hpp"

#include <cstdlib>

#include "core/failure.hpp"
#include "cuda/gpu.hpp"

namespace convene {
namespace {

std::size_t bytes_for(dtype type, const shape& extents) {
  if (size_of(type) > 0) return extents.elements() * size_of(type);
  core::raise(errc::invalid_argument, "tensor: {} is not a dtype", static_cast<int>(type));
}

tensor allocate_on_host(dtype type, const shape& extents, bool zeroed) {
  // calloc takes large blocks from the kernel, already zero, and so touches none of their pages.
  constexpr std::size_t alignment = 64;
  const std::size_t bytes = bytes_for(type, extents);
  std::size_t space = bytes + alignment;
  std::shared_ptr<void> owner(zeroed ? std::calloc(space, 1) : std::malloc(space), std::free);
  void* data = owner.get();
  if (data == nullptr) throw std::bad_alloc();
  std::align(alignment, bytes, data, space);
  return {tensor_view(data, type, extents), std::move(owner)};
}

tensor allocate_on_gpu(dtype type, const shape& extents, device where, cuda_stream stream) {
  const std::size_t bytes = bytes_for(type, extents);
  try {
    cuda::gpu& gpu = cuda::gpu::open(where.index());
    const std::shared_ptr<void> owner = bytes > 0 ? gpu.allocate(bytes, stream) : nullptr;
    return {tensor_view(owner.get(), type, extents, where), owner};
  } catch (const exception& e) {
    throw exception(core::within("tensor", e.error()));
  }
}

}  // namespace

tensor::tensor(convene::dtype type, const convene::shape& extents, convene::device where,
               cuda_stream stream)
    : tensor(where.is_host() ? allocate_on_host(type, extents, true)
                             : allocate_on_gpu(type, extents, where, stream)) {}

void release_cached_memory(device where) try {
  if (where.is_cuda()) cuda::gpu::open(where.index()).release_cached_memory();
} catch (const exception& e) {
  throw exception(core::within("release_cached_memory", e.error()));
}

tensor kernels::uninitialised(dtype type, const shape& extents) {
  return allocate_on_host(type, extents, false);
}

}  // namespace convene
