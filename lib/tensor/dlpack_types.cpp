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
  std::uint16_t lanes = 1;

  constexpr std::uint8_t bits() const noexcept {
    return static_cast<std::uint8_t>(8 * size_of(type) / lanes);
  }
};

constexpr auto type_codes = std::to_array<type_code>({
    {dtype::int8, kDLInt},
    {dtype::int16, kDLInt},
    {dtype::int32, kDLInt},
    {dtype::int64, kDLInt},
    {dtype::uint8, kDLUInt},
    {dtype::uint16, kDLUInt},
    {dtype::uint32, kDLUInt},
    {dtype::uint64, kDLUInt},
    {dtype::float16, kDLFloat},
    {dtype::float32, kDLFloat},
    {dtype::float64, kDLFloat},
    {dtype::bfloat16, kDLBfloat},
    {dtype::boolean, kDLBool},
    {dtype::float8_e4m3, kDLFloat8_e4m3fn},  // CUDA's and NCCL's format, which has no infinity.
    {dtype::float8_e5m2, kDLFloat8_e5m2},
    {dtype::float8_e4m3fnuz, kDLFloat8_e4m3fnuz},
    {dtype::float8_e5m2fnuz, kDLFloat8_e5m2fnuz},
    {dtype::float8_e8m0, kDLFloat8_e8m0fnu},
    {dtype::float4_e2m1x2, kDLFloat4_e2m1fn, 2},
    {dtype::complex64, kDLComplex},
    {dtype::complex128, kDLComplex},
});

}  // namespace

dtype import_dtype(DLDataType given) {
  for (const type_code& known : type_codes) {
    if (given.code != known.code || given.bits != known.bits()) continue;
    if (given.lanes == known.lanes) return known.type;
    core::raise(errc::unsupported, "an element has {} lanes, not {}", given.lanes, known.lanes);
  }
  core::raise(errc::unsupported, "there is no dtype for DLPack's type code {} with {} bits",
              given.code, given.bits);
}

DLDataType export_dtype(dtype type) {
  const auto* const known = std::ranges::find(type_codes, type, &type_code::type);
  if (known == type_codes.end())
    core::raise(errc::unsupported, "DLPack has no type for {}", to_string(type));
  return {static_cast<std::uint8_t>(known->code), known->bits(), known->lanes};
}

}  // namespace convene::kernels
