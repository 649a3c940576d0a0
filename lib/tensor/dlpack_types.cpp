#include "tensor/dlpack_types.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/failure.hpp"

namespace convene::kernels {
namespace {

struct type_code {
  dtype type;
  DLDataTypeCode code;
};

constexpr auto type_codes = std::to_array<type_code>({
    {dtype::int8, kDLInt},
    {dtype::int16, kDLInt},
    {dtype::int32, kDLInt},
    {dtype::int64, kDLInt},
    {dtype::uint8, kDLUInt},
    {dtype::uint32, kDLUInt},
    {dtype::uint64, kDLUInt},
    {dtype::float16, kDLFloat},
    {dtype::float32, kDLFloat},
    {dtype::float64, kDLFloat},
    {dtype::bfloat16, kDLBfloat},
    {dtype::boolean, kDLBool},
    {dtype::float8_e4m3, kDLFloat8_e4m3fn},  // CUDA's and NCCL's format, which has no infinity.
    {dtype::float8_e5m2, kDLFloat8_e5m2},
});

}  // namespace

dtype import_dtype(DLDataType given) {
  if (given.lanes != 1) {
    core::raise(errc::unsupported, "an element has {} lanes, not 1", given.lanes);
  }
  for (const auto& [type, code] : type_codes) {
    if (given.code == code && given.bits == 8 * size_of(type)) return type;
  }
  core::raise(errc::unsupported, "there is no dtype for DLPack's type code {} with {} bits",
              given.code, given.bits);
}

DLDataType export_dtype(dtype type) {
  const DLDataTypeCode code = std::ranges::find(type_codes, type, &type_code::type)->code;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

}  // namespace convene::kernels
