#include <cstdint>

#include <convene/tensor.hpp>

#include "core/failure.hpp"

namespace convene {
namespace {

bool has_cpp_type(dtype type) noexcept {
  switch (type) {
    case dtype::float16:
    case dtype::bfloat16:
    case dtype::float8_e4m3:
    case dtype::float8_e5m2:
    case dtype::float8_e4m3fnuz:
    case dtype::float8_e5m2fnuz:
    case dtype::float8_e8m0:
    case dtype::float4_e2m1x2:
      return false;
    default:
      return true;
  }
}

}  // namespace

void shape::throw_bad_extent(std::size_t extent) const {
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

}  // namespace convene
