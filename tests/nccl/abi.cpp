// Compares the library's own declarations with NVIDIA's headers. Given the real libraries' files,
// it also finds every function in them.

#include <cuda_runtime_api.h>
// nccl.h asks for this header, whose C++ overloads would hide the types of the C functions.
#define __CUDA_RUNTIME_H__  // NOLINT(bugprone-reserved-identifier)
#include <nccl.h>

#include <cstdio>

#include "nccl/api.hpp"

namespace {

using namespace convene;

/// What stands for a type of theirs.
template <class T>
struct ours : std::conditional<std::is_enum_v<T>, int, T> {};
template <class T>
struct ours<T*> : std::add_pointer<typename ours<T>::type> {};
template <class Result, class... Args>
struct ours<Result(Args...)>
    : std::type_identity<typename ours<Result>::type(typename ours<Args>::type...)> {};
template <>
struct ours<cudaPointerAttributes> : std::type_identity<cuda::pointer_attributes> {};
template <>
struct ours<const cudaMemPoolProps> : std::type_identity<const cuda::pool_properties> {};
template <>
struct ours<ncclUniqueId> : std::type_identity<nccl::unique_id> {};
template <>
struct ours<ncclConfig_t> : std::type_identity<nccl::init_config> {};

#define SAME_TYPE(member, symbol, ...) \
  static_assert(std::is_same_v<ours<decltype(symbol)>::type, __VA_ARGS__>, #symbol);

template <class Theirs>
constexpr bool same(Theirs theirs, long value) {
  return static_cast<long>(theirs) == value;
}

static_assert(sizeof(cudaError_t) == sizeof(int) && sizeof(ncclResult_t) == sizeof(int));
static_assert(same(cudaSuccess, cuda::success) && same(cudaErrorNotReady, cuda::not_ready));
static_assert(same(cudaErrorMemoryAllocation, cuda::out_of_memory));
static_assert(same(cudaErrorInvalidResourceHandle, cuda::invalid_handle));
static_assert(same(cudaErrorStubLibrary, cuda::stub_driver));
static_assert(same(cudaErrorInsufficientDriver, cuda::insufficient_driver));
static_assert(same(cudaErrorStreamCaptureImplicit, cuda::implicit_capture));
static_assert(same(cudaStreamNonBlocking, cuda::non_blocking_stream));
static_assert(same(cudaEventDisableTiming, cuda::untimed_event));
static_assert(same(cudaStreamCaptureStatusNone, cuda::not_capturing));
static_assert(same(cudaStreamCaptureModeRelaxed, cuda::relaxed_capture));
static_assert(same(cudaMemcpyDefault, cuda::inferred_direction));
static_assert(same(cudaMemoryTypeDevice, cuda::pointer_attributes::on_device));
static_assert(same(cudaMemoryTypeManaged, cuda::pointer_attributes::managed));
static_assert(sizeof(cudaPointerAttributes) <= sizeof(cuda::pointer_attributes));
static_assert(offsetof(cudaPointerAttributes, device) ==
              offsetof(cuda::pointer_attributes, device));
static_assert(same(cudaMemPoolAttrReleaseThreshold, cuda::pool_release_threshold));
static_assert(same(cudaMemAllocationTypePinned, cuda::pool_properties().allocation_type));
static_assert(same(cudaMemLocationTypeDevice, cuda::pool_properties().location_type));
static_assert(sizeof(cudaMemPoolProps) == sizeof(cuda::pool_properties));
static_assert(offsetof(cudaMemPoolProps, location.id) == offsetof(cuda::pool_properties, device));

static_assert(same(ncclSuccess, nccl::success) && same(ncclInProgress, nccl::in_progress));
static_assert(same(ncclRemoteError, nccl::remote_error));
static_assert(sizeof(ncclUniqueId) == sizeof(nccl::unique_id));
static_assert(offsetof(ncclConfig_t, blocking) == offsetof(nccl::init_config, blocking));
static_assert(offsetof(ncclConfig_t, netName) == offsetof(nccl::init_config, network));
static_assert(offsetof(ncclConfig_t, splitShare) == sizeof(nccl::init_config));
constexpr ncclConfig_t their_config = NCCL_CONFIG_INITIALIZER;
static_assert(their_config.magic == nccl::init_config().magic);
static_assert(their_config.maxCTAs == nccl::init_config().unset[2]);

using nccl::code_of;
static_assert(same(ncclInt8, code_of(dtype::int8)) && same(ncclUint8, code_of(dtype::uint8)));
static_assert(same(ncclInt32, code_of(dtype::int32)) && same(ncclUint32, code_of(dtype::uint32)));
static_assert(same(ncclInt64, code_of(dtype::int64)) && same(ncclUint64, code_of(dtype::uint64)));
static_assert(same(ncclFloat16, code_of(dtype::float16)));
static_assert(same(ncclBfloat16, code_of(dtype::bfloat16)));
static_assert(same(ncclFloat32, code_of(dtype::float32)));
static_assert(same(ncclFloat64, code_of(dtype::float64)));
static_assert(same(ncclSum, code_of(reduce_op::sum)) &&
              same(ncclProd, code_of(reduce_op::product)));
static_assert(same(ncclMin, code_of(reduce_op::min)) && same(ncclMax, code_of(reduce_op::max)));
static_assert(same(ncclAvg, code_of(reduce_op::average)));
static_assert(same(ncclInvalidArgument, nccl::invalid_argument));
static_assert(code_of(dtype::int16) == nccl::no_code &&
              code_of(reduce_op::bit_and) == nccl::no_code);

}  // namespace

namespace convene::cuda {
CONVENE_CUDA_FUNCTIONS(SAME_TYPE)
}
namespace convene::nccl {
CONVENE_NCCL_FUNCTIONS(SAME_TYPE)
#ifdef NCCL_REVOKE_DEFAULT
static_assert(std::is_same_v<ours<decltype(&ncclCommRevoke)>::type, decltype(api::revoke)>);
#endif
}  // namespace convene::nccl

int main(int argc, char** argv) try {
  if (reinterpret_cast<std::uintptr_t>(cudaStreamPerThread) != cuda::per_thread_stream) return 1;
  if (argc != 3) return 77;  // Skipped.
  const cuda::runtime& runtime = cuda::runtime::load(argv[1]);
  const nccl::api& api = nccl::api::load(argv[2]);
  std::printf("%s; %s\n", runtime.describe(cuda::not_ready), api.describe(nccl::remote_error));
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
