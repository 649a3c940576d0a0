#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include <dlpack/dlpack.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/dlpack.hpp>

#include "core/failure.hpp"
#include "tensor/checks.hpp"
#include "tensor/dlpack_types.hpp"

namespace convene {
namespace {

device import_device(DLDevice given) {
  switch (given.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return device::host();
    case kDLCUDA:
    case kDLCUDAManaged:
      if (given.device_id >= 0) return device::cuda(given.device_id);
      core::raise(errc::invalid_argument, "the device's id is {}, which is no GPU's index",
                  given.device_id);
    default:
      core::raise(errc::unsupported, "DLPack's device type {} is neither the host nor CUDA",
                  static_cast<int>(given.device_type));
  }
}

shape import_shape(const DLTensor& given) {
  if (given.ndim < 0 || std::cmp_greater(given.ndim, shape::max_dimensions)) {
    core::raise(errc::invalid_argument, "the tensor has {} dimensions, not 0 to {}", given.ndim,
                shape::max_dimensions);
  }
  if (given.ndim > 0 && given.shape == nullptr) {
    core::raise(errc::invalid_argument, "the tensor has {} extents at a null pointer", given.ndim);
  }
  std::array<std::size_t, shape::max_dimensions> extents{};
  std::copy_n(given.shape, given.ndim, extents.begin());
  return shape(std::span(extents).first(static_cast<std::size_t>(given.ndim)));
}

std::array<std::int64_t, shape::max_dimensions> contiguous_strides(const shape& extents) noexcept {
  std::array<std::int64_t, shape::max_dimensions> strides{};
  std::int64_t stride = 1;
  for (std::size_t i = extents.dimensions(); i-- > 0;) {
    strides[i] = stride;
    // The other extents of an empty tensor may have a product that overflows.
    if (extents.elements() > 0) stride *= static_cast<std::int64_t>(extents[i]);
  }
  return strides;
}

void check_strides(const shape& extents, const std::int64_t* strides) {
  if (strides == nullptr) return;  // How DLPack said "contiguous" before 1.2.
  const auto wanted = contiguous_strides(extents);
  for (std::size_t i = 0; i < extents.dimensions(); ++i) {
    if (extents[i] == 1 || strides[i] == wanted[i]) continue;
    core::raise(errc::unsupported,
                "the tensor is strided, with shape {} and strides [{}]; make it contiguous first",
                to_string(extents), fmt::join(strides, strides + extents.dimensions(), ", "));
  }
}

tensor_view import_view(const DLTensor& given, std::string_view operation) try {
  const dtype type = kernels::import_dtype(given.dtype);
  const device where = import_device(given.device);
  const shape extents = import_shape(given);
  if (extents.elements() == 0) return {nullptr, type, extents, where};
  check_strides(extents, given.strides);
  if (const error e = kernels::check_memory(given.data, extents.elements(), type, "tensor")) {
    throw exception(e);
  }
  const std::size_t bytes = extents.elements() * size_of(type);
  const std::uintptr_t room =
      std::numeric_limits<std::uintptr_t>::max() - reinterpret_cast<std::uintptr_t>(given.data);
  if (given.byte_offset > room || bytes > room - given.byte_offset) {
    core::raise(errc::invalid_argument, "{} bytes at offset {} from {} overflow the address space",
                bytes, given.byte_offset, given.data);
  }
  return {static_cast<std::byte*>(given.data) + given.byte_offset, type, extents, where};
} catch (const exception& e) {
  throw exception(core::within(operation, e.error()));
}

template <class Managed>
std::shared_ptr<void> take_over(Managed* managed) {
  if (managed == nullptr) core::raise(errc::invalid_argument, "from_dlpack: the pointer is null");
  return {managed, [](Managed* self) {
            if (self->deleter != nullptr) self->deleter(self);
          }};
}

/// An exported DLPack struct and all that it points to. The struct's deleter frees it.
template <class Managed>
struct exported_tensor {
  Managed managed{};
  tensor source;
  std::array<std::int64_t, shape::max_dimensions> extents{};
  std::array<std::int64_t, shape::max_dimensions> strides{};
};

template <class Managed>
Managed* export_tensor(tensor source, std::string_view operation) {
  const dtype type = source.dtype();
  if (const error e = kernels::check_memory(source.data(), source.size(), type, "tensor")) {
    throw exception(core::within(operation, e));
  }
  const DLDataType element = kernels::export_dtype(type);
  auto* const held = new exported_tensor<Managed>;
  std::ranges::copy(source.shape(), held->extents.begin());
  held->strides = contiguous_strides(source.shape());
  held->managed.dl_tensor = {
      .data = source.empty() ? nullptr : source.data(),
      .device = {source.device().is_host() ? kDLCPU : kDLCUDA, source.device().index()},
      .ndim = static_cast<std::int32_t>(source.shape().dimensions()),
      .dtype = element,
      .shape = held->extents.data(),
      .strides = held->strides.data(),
      .byte_offset = 0};
  held->source = std::move(source);
  held->managed.manager_ctx = held;
  held->managed.deleter = [](Managed* self) {
    delete static_cast<exported_tensor<Managed>*>(self->manager_ctx);
  };
  return &held->managed;
}

}  // namespace

tensor from_dlpack(DLManagedTensorVersioned* managed, dlpack_access access) {
  std::shared_ptr<void> owner = take_over(managed);
  // In another major version, only the version and the deleter are where we expect them.
  if (const DLPackVersion version = managed->version; version.major != DLPACK_MAJOR_VERSION) {
    core::raise(errc::unsupported, "from_dlpack: the tensor is of DLPack {}.{}, not {}.x",
                version.major, version.minor, DLPACK_MAJOR_VERSION);
  }
  if ((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0 && access != dlpack_access::read_only) {
    core::raise(errc::invalid_argument,
                "from_dlpack: the tensor is read-only; pass dlpack_access::read_only if nothing "
                "will write it");
  }
  return {import_view(managed->dl_tensor, "from_dlpack"), std::move(owner)};
}

tensor from_dlpack(DLManagedTensor* managed) {
  std::shared_ptr<void> owner = take_over(managed);
  return {import_view(managed->dl_tensor, "from_dlpack"), std::move(owner)};
}

tensor_view detail::view_dl_tensor(const void* described) {
  return import_view(*static_cast<const DLTensor*>(described), "view_dlpack");
}

DLManagedTensorVersioned* to_dlpack(tensor source, dlpack_access access) {
  auto* const managed = export_tensor<DLManagedTensorVersioned>(std::move(source), "to_dlpack");
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  if (access == dlpack_access::read_only) managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  return managed;
}

DLManagedTensor* to_dlpack_unversioned(tensor source) {
  return export_tensor<DLManagedTensor>(std::move(source), "to_dlpack_unversioned");
}

}  // namespace convene
