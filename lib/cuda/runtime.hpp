#pragma once

// The parts of CUDA's runtime that convene uses, declared here so that no build needs the toolkit.
// tests/nccl/abi.cpp compares them with the real headers.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include <convene/device.hpp>

#include "cuda/library.hpp"

struct CUctx_st;            // NOLINT(readability-identifier-naming): CUDA's name
struct CUmemPoolHandle_st;  // NOLINT(readability-identifier-naming)

namespace convene::cuda {

using status = int;
inline constexpr status success = 0;
inline constexpr status out_of_memory = 2;
inline constexpr status stub_driver = 34;
inline constexpr status insufficient_driver = 35;
inline constexpr status invalid_handle = 400;
inline constexpr status not_ready = 600;
inline constexpr status implicit_capture = 906;

inline constexpr unsigned non_blocking_stream = 1;
inline constexpr std::uintptr_t per_thread_stream = 2;
inline constexpr unsigned untimed_event = 2;
inline constexpr int not_capturing = 0;
inline constexpr int relaxed_capture = 2;
inline constexpr int inferred_direction = 4;

struct pointer_attributes {
  static constexpr int on_device = 2;
  static constexpr int managed = 3;

  int type = 0;
  int device = 0;
  std::array<void*, 10> unused{};
};

using memory_pool = CUmemPoolHandle_st*;
inline constexpr int pool_release_threshold = 4;

struct pool_properties {
  int allocation_type = 1;  ///< Pinned, which is the only kind on a device.
  int handle_types = 0;
  int location_type = 1;  ///< A device.
  int device = 0;
  std::array<void*, 9> unused{};
};

#define CONVENE_CUDA_FUNCTIONS(X)                                                             \
  X(device_count, cudaGetDeviceCount, status(int*))                                           \
  X(driver_version, cudaDriverGetVersion, status(int*))                                       \
  X(driver_function, cudaGetDriverEntryPointByVersion,                                        \
    status(const char*, void**, unsigned, unsigned long long, int*))                          \
  X(set_device, cudaSetDevice, status(int))                                                   \
  X(describe, cudaGetErrorString, const char*(status))                                        \
  X(take_last_error, cudaGetLastError, status())                                              \
  X(exchange_capture_mode, cudaThreadExchangeStreamCaptureMode, status(int*))                 \
  X(create_stream, cudaStreamCreateWithPriority, status(cuda_stream*, unsigned, int))         \
  X(destroy_stream, cudaStreamDestroy, status(cuda_stream))                                   \
  X(synchronize, cudaStreamSynchronize, status(cuda_stream))                                  \
  X(query_stream, cudaStreamQuery, status(cuda_stream))                                       \
  X(wait_for_event, cudaStreamWaitEvent, status(cuda_stream, cuda_event, unsigned))           \
  X(is_capturing, cudaStreamIsCapturing, status(cuda_stream, int*))                           \
  X(launch_graph, cudaGraphLaunch, status(cuda_graph_exec, cuda_stream))                      \
  X(create_event, cudaEventCreateWithFlags, status(cuda_event*, unsigned))                    \
  X(destroy_event, cudaEventDestroy, status(cuda_event))                                      \
  X(record, cudaEventRecord, status(cuda_event, cuda_stream))                                 \
  X(query, cudaEventQuery, status(cuda_event))                                                \
  X(attributes_of, cudaPointerGetAttributes, status(pointer_attributes*, const void*))        \
  X(create_pool, cudaMemPoolCreate, status(memory_pool*, const pool_properties*))             \
  X(set_pool_attribute, cudaMemPoolSetAttribute, status(memory_pool, int, void*))             \
  X(trim_pool, cudaMemPoolTrimTo, status(memory_pool, std::size_t))                           \
  X(allocate, cudaMallocFromPoolAsync, status(void**, std::size_t, memory_pool, cuda_stream)) \
  X(deallocate, cudaFreeAsync, status(void*, cuda_stream))                                    \
  X(copy_2d, cudaMemcpy2DAsync,                                                               \
    status(void*, std::size_t, const void*, std::size_t, std::size_t, std::size_t, int,       \
           cuda_stream))                                                                      \
  X(fill, cudaMemsetAsync, status(void*, int, std::size_t, cuda_stream))

#define CONVENE_DECLARE_FUNCTION(member, symbol, ...) \
  std::add_pointer_t<__VA_ARGS__> member = nullptr;  // NOLINT(bugprone-macro-parentheses)
#define CONVENE_RESOLVE_FUNCTION(member, symbol, ...) file.resolve(member, #symbol);

/// Pointers to the CUDA runtime's functions, resolved once for the process.
struct runtime {
  static constexpr std::array sonames{"libcudart.so.13", "libcudart.so.12"};
  static constexpr library::description source{"the CUDA runtime", "CONVENE_CUDART", sonames};

  /// Loads the runtime from `path`, or as `library` says. It needs no driver. Throws `exception`.
  static const runtime& load(const std::string& path);

  explicit runtime(const library& file);

  int version = 0;  ///< 13010 is 13.1.
  CONVENE_CUDA_FUNCTIONS(CONVENE_DECLARE_FUNCTION)
};

/// Formats a CUDA version: 13010 gives "13.1".
std::string name_version(int version);

}  // namespace convene::cuda
