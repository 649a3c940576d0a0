// The entry points for versions, errors, devices and contexts.

#include <cuda.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "stand_in/call.hpp"

using namespace stand_in;

namespace {

struct error_text {
  cudaError_t code;
  const char* name;
  const char* meaning;
};

#define ERROR_TEXT(code, meaning) (error_text{code, #code, meaning})
constexpr std::array error_texts{
    ERROR_TEXT(cudaSuccess, "no error"),
    ERROR_TEXT(cudaErrorInvalidValue, "invalid argument"),
    ERROR_TEXT(cudaErrorMemoryAllocation, "out of memory"),
    ERROR_TEXT(cudaErrorStubLibrary, "the CUDA driver is a stub"),
    ERROR_TEXT(cudaErrorInsufficientDriver, "the CUDA driver is missing or too old"),
    ERROR_TEXT(cudaErrorNoDevice, "there is no CUDA device"),
    ERROR_TEXT(cudaErrorInvalidDevice, "invalid device"),
    ERROR_TEXT(cudaErrorInvalidResourceHandle, "invalid handle"),
    ERROR_TEXT(cudaErrorIllegalState, "illegal state"),
    ERROR_TEXT(cudaErrorNotReady, "not ready"),
    ERROR_TEXT(cudaErrorIllegalAddress, "illegal memory access"),
    ERROR_TEXT(cudaErrorMisalignedAddress, "misaligned address"),
    ERROR_TEXT(cudaErrorLaunchFailure, "launch failure"),
    ERROR_TEXT(cudaErrorStreamCaptureUnsupported, "not permitted during a capture"),
    ERROR_TEXT(cudaErrorStreamCaptureInvalidated, "the capture was invalidated"),
    ERROR_TEXT(cudaErrorStreamCaptureIsolation, "a dependency would cross a capture's boundary"),
    ERROR_TEXT(cudaErrorStreamCaptureImplicit, "the legacy stream would depend on a capture"),
    ERROR_TEXT(cudaErrorStreamCaptureWrongThread, "another thread began the capture"),
    ERROR_TEXT(cudaErrorCapturedEvent, "the event was recorded in a capture")};
#undef ERROR_TEXT

error_text text_of(cudaError_t code) {
  const call self("cudaGetErrorString", may_block::no);
  for (const error_text& each : error_texts)
    if (each.code == code) return each;
  return {code, "unrecognized error code", "unrecognized error code"};
}

CUresult get_current_context(CUcontext* context) {
  const call self("cuCtxGetCurrent", may_block::no);
  *context = reinterpret_cast<CUcontext>(this_thread().context);
  return CUDA_SUCCESS;
}

CUresult set_current_context(CUcontext context) {
  const call self("cuCtxSetCurrent", may_block::no);
  bool known = context == nullptr;
  for (int index = 0; index < max_devices; ++index)
    known |= context == reinterpret_cast<CUcontext>(&device_at(index));
  if (!known) return CUDA_ERROR_INVALID_CONTEXT;
  this_thread().context = reinterpret_cast<device*>(context);
  return CUDA_SUCCESS;
}

int device_count() { return static_cast<int>(std::min<long>(process().devices, max_devices)); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cuda_call(__func__, may_block::no, [&](call&) {
    const auto chosen = static_cast<int>(process().cudart_version);
    *version = chosen != 0 ? chosen : CUDART_VERSION;
  });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return cuda_call(__func__, may_block::no, [&](call&) {
    *version = process().driver_error == cudaErrorInsufficientDriver ? 0 : CUDART_VERSION;
  });
}

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).meaning; }

cudaError_t cudaGetLastError() {
  const call self(__func__, may_block::no);
  const cudaError_t last = std::exchange(this_thread().last_error, cudaSuccess);
  const long sticky = current_device().sticky_error;
  return sticky != 0 ? static_cast<cudaError_t>(sticky) : last;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.need_driver();
    *count = device_count();
  });
}

cudaError_t cudaGetDevice(int* index) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.need_driver();
    *index = current_device().index;
  });
}

cudaError_t cudaSetDevice(int index) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.need_driver();
    require(index >= 0 && index < device_count(), cudaErrorInvalidDevice);
    self.bind(device_at(index));
    self.enter(device_at(index));
  });
}

cudaError_t cudaDeviceSynchronize() {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    device& owner = self.enter(self.context());
    check_capture_mode();
    wait_for_all(self.held, tails(owner));
    owner.trim_pools();
    check_sticky_error(owner);
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.enter(self.context());
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.need_driver();
    const std::string_view name = symbol;
    *function = nullptr;
    if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(&get_current_context);
    if (name == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(&set_current_context);
    if (status == nullptr) return;
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
