#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include <dlpack/dlpack.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/dlpack.hpp>

#include "core/failure.hpp"
#include "tensor/checks.hpp"
#include "tensor/dlpack_types.hpp"
#include "tensor/layout.hpp"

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

/// The axes of a tensor that is not empty. Throws `exception` if they leave the address space.
std::vector<kernels::axis> import_axes(const DLTensor& given, const shape& extents,
                                       std::size_t element) {
  const auto contiguous = contiguous_strides(extents);
  // Null is how DLPack said "contiguous" before 1.2.
  const std::int64_t* const strides = given.strides != nullptr ? given.strides : contiguous.data();
  std::vector<kernels::axis> axes(extents.dimensions());
  std::ptrdiff_t lowest = 0;
  bool overflows = __builtin_add_overflow(reinterpret_cast<std::uintptr_t>(given.data),
                                          given.byte_offset, &lowest);
  std::ptrdiff_t highest = lowest;
  for (std::size_t d = 0; d < axes.size(); ++d) {
    axes[d].extent = extents[d];
    if (extents[d] == 1) continue;
    std::ptrdiff_t reach = 0;
    overflows |= __builtin_mul_overflow(strides[d], element, &axes[d].stride);
    overflows |= __builtin_mul_overflow(axes[d].stride, extents[d] - 1, &reach);
    std::ptrdiff_t& bound = reach < 0 ? lowest : highest;
    overflows |= __builtin_add_overflow(bound, reach, &bound);
  }
  if (overflows || lowest <= 0 || __builtin_add_overflow(highest, element, &highest)) {
    core::raise(errc::invalid_argument,
                "shape {} with strides [{}], at offset {} from {}, overflows the address space",
                to_string(extents), fmt::join(strides, strides + axes.size(), ", "),
                given.byte_offset, given.data);
  }
  return axes;
}

strided_view import_strided(const DLTensor& given, std::shared_ptr<void> owner,
                            std::string_view operation) try {
  const dtype type = kernels::import_dtype(given.dtype);
  const device where = import_device(given.device);
  const shape extents = import_shape(given);
  if (extents.elements() == 0)
    return {tensor_view(nullptr, type, extents, where), std::move(owner)};

  if (const error e = kernels::check_memory(given.data, extents.elements(), type, "tensor")) {
    throw exception(e);
  }
  std::vector<kernels::axis> axes = import_axes(given, extents, size_of(type));
  const std::byte* const first = static_cast<std::byte*>(given.data) + given.byte_offset;
  return kernels::make_view({first, type, extents, where}, std::move(axes), std::move(owner));
} catch (const exception& e) {
  throw exception(core::within(operation, e.error()));
}

tensor_view import_view(const DLTensor& given, std::string_view operation) {
  const strided_view view = import_strided(given, nullptr, operation);
  if (view.is_contiguous()) return {view.data(), view.dtype(), view.shape(), view.device()};
  core::raise(errc::unsupported,
              "{0}: the tensor is strided, with shape {1} and strides [{2}]; use {0}_strided",
              operation, to_string(view.shape()),
              fmt::join(given.strides, given.strides + given.ndim, ", "));
}

template <class Managed>
std::shared_ptr<void> take_over(Managed* managed, std::string_view operation) {
  if (managed == nullptr) core::raise(errc::invalid_argument, "{}: the pointer is null", operation);
  return {managed, [](Managed* self) {
            if (self->deleter != nullptr) self->deleter(self);
          }};
}

std::shared_ptr<void> take_over(DLManagedTensorVersioned* managed, dlpack_access access,
                                std::string_view operation) {
  std::shared_ptr<void> owner = take_over(managed, operation);
  // In another major version, only the version and the deleter are where we expect them.
  if (const DLPackVersion version = managed->version; version.major != DLPACK_MAJOR_VERSION) {
    core::raise(errc::unsupported, "{}: the tensor is of DLPack {}.{}, not {}.x", operation,
                version.major, version.minor, DLPACK_MAJOR_VERSION);
  }
  if ((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0 && access != dlpack_access::read_only) {
    core::raise(
        errc::invalid_argument,
        "{}: the tensor is read-only; pass dlpack_access::read_only if nothing will write it",
        operation);
  }
  return owner;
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
Managed* export_tensor(tensor source, std::string_view operation) try {
  const dtype type = source.dtype();
  if (const error e = kernels::check_memory(source.data(), source.size(), type, "tensor")) {
    throw exception(e);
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
} catch (const exception& e) {
  throw exception(core::within(operation, e.error()));
}

}  // namespace

tensor from_dlpack(DLManagedTensorVersioned* managed, dlpack_access access) {
  std::shared_ptr<void> owner = take_over(managed, access, "from_dlpack");
  return {import_view(managed->dl_tensor, "from_dlpack"), std::move(owner)};
}

tensor from_dlpack(DLManagedTensor* managed) {
  std::shared_ptr<void> owner = take_over(managed, "from_dlpack");
  return {import_view(managed->dl_tensor, "from_dlpack"), std::move(owner)};
}

strided_view from_dlpack_strided(DLManagedTensorVersioned* managed, dlpack_access access) {
  std::shared_ptr<void> owner = take_over(managed, access, "from_dlpack_strided");
  return import_strided(managed->dl_tensor, std::move(owner), "from_dlpack_strided");
}

strided_view from_dlpack_strided(DLManagedTensor* managed) {
  std::shared_ptr<void> owner = take_over(managed, "from_dlpack_strided");
  return import_strided(managed->dl_tensor, std::move(owner), "from_dlpack_strided");
}

strided_view detail::view_strided_dl_tensor(const void* described) {
  return import_strided(*static_cast<const DLTensor*>(described), nullptr, "view_dlpack_strided");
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
