#include <cstdint>
#include <cstdlib>

#include <convene/tensor.hpp>

#include "core/failure.hpp"
#include "tensor/memory.hpp"

namespace convene {
namespace {

bool has_cpp_type(dtype type) noexcept {
  return type != dtype::float16 && type != dtype::bfloat16 && type != dtype::float8_e4m3 &&
         type != dtype::float8_e5m2;
}

tensor allocate(dtype type, const shape& extents, device where, bool zeroed) {
  if (size_of(type) == 0) {
    core::raise(errc::invalid_argument, "tensor: {} is not a dtype", static_cast<int>(type));
  }
  if (!where.is_host()) {
    core::raise(errc::unsupported, "tensor: cannot allocate on {}: there is no GPU backend",
                to_string(where));
  }
  // calloc takes large blocks from the kernel, already zero, and so touches none of their pages.
  constexpr std::size_t alignment = 64;
  const std::size_t bytes = extents.elements() * size_of(type);
  std::size_t space = bytes + alignment;
  std::shared_ptr<void> owner(zeroed ? std::calloc(space, 1) : std::malloc(space), std::free);
  void* data = owner.get();
  if (data == nullptr) throw std::bad_alloc();
  std::align(alignment, bytes, data, space);
  return {tensor_view(data, type, extents), std::move(owner)};
}

}  // namespace

void shape::refuse(std::size_t extent) const {
  if (dimensions_ == max_dimensions) {
    core::raise(errc::invalid_argument, "shape: more than {} dimensions", max_dimensions);
  }
  if (const auto as_signed = static_cast<std::int64_t>(extent); as_signed < 0) {
    core::raise(errc::invalid_argument, "shape: extent {} is negative ({})", dimensions_,
                as_signed);
  }
  core::raise(errc::invalid_argument, "shape: {} by {} is more than {} elements", to_string(*this),
              extent, max_elements);
}

void detail::check_access(dtype actual, const void* data, std::optional<dtype> wanted,
                          std::size_t size, std::size_t alignment) {
  if (has_cpp_type(actual) ? wanted != actual : size != size_of(actual)) {
    core::raise(errc::invalid_argument, "as: the tensor holds {}, not {}", to_string(actual),
                wanted ? std::string(to_string(*wanted)) : fmt::format("a {}-byte type", size));
  }
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    core::raise(errc::invalid_argument, "as: the data at {} is not aligned to {} bytes", data,
                alignment);
  }
}

tensor::tensor(convene::dtype type, const convene::shape& extents, convene::device where)
    : tensor(allocate(type, extents, where, true)) {}

tensor kernels::uninitialised(dtype type, const shape& extents) {
  return allocate(type, extents, device::host(), false);
}

}  // namespace convene
