#pragma once

// The parts of NCCL's API that convene uses, declared here so that no build needs nccl.h.
// tests/nccl/abi.cpp compares them with the real header.

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include <climits>

#include <convene/dtype.hpp>
#include <convene/error.hpp>

#include "backend/device_backend.hpp"
#include "cuda/runtime.hpp"
#include "tensor/kernels.hpp"

struct ncclComm;  // NOLINT(readability-identifier-naming): NCCL's name

namespace convene::nccl {

using handle = ncclComm*;

using result = int;
inline constexpr result success = 0;
inline constexpr result invalid_argument = 4;
inline constexpr result remote_error = 6;
inline constexpr result in_progress = 7;

inline bool is_error(result code) noexcept { return code != success && code != in_progress; }

struct unique_id {
  backends::unique_id bytes{};
};

/// `ncclConfig_t` as of 2.17, which later versions accept.
struct init_config {
  std::size_t size = sizeof(init_config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = 0;
  std::array<int, 3> unset{INT_MIN, INT_MIN, INT_MIN};
  const char* network = nullptr;
};

/// The number of what NCCL does not have.
inline constexpr int no_code = -1;

/// NCCL's numbers for a dtype that it reduces, and for a reduction; or else `no_code`.
constexpr int code_of(dtype type) noexcept {
  constexpr std::array codes{0, 1, 2, 3, 4, 5, 6, 9, 7, 8};
  const auto index = static_cast<std::size_t>(type);
  return index < codes.size() ? codes[index] : no_code;
}
constexpr int code_of(reduce_op op) noexcept {
  constexpr std::array codes{0, 1, 3, 2, 4};
  const auto index = static_cast<std::size_t>(op);
  return index < codes.size() ? codes[index] : no_code;
}

/// The dtype that NCCL is told for `type`. One element may be several of these.
constexpr dtype part_of(dtype type) noexcept {
  if (type == dtype::complex64) return dtype::float32;
  if (type == dtype::complex128) return dtype::float64;
  return type == dtype::boolean ? dtype::uint8 : type;
}

/// A reduction in NCCL's terms.
struct reduction {
  int type;
  int op;
  std::size_t parts;  ///< How many of NCCL's elements make one of ours.
};

/// Empty if NCCL cannot express `op` on `type` exactly.
constexpr std::optional<reduction> reduction_for(dtype type, reduce_op op) noexcept {
  if (!kernels::can_reduce(type, op)) return std::nullopt;
  if (type == dtype::boolean) {
    op = kernels::on_booleans(op);
    if (op == reduce_op::bit_or) op = reduce_op::max;
    if (op == reduce_op::bit_and) op = reduce_op::min;
  }
  const dtype part = part_of(type);
  if (code_of(part) == no_code || code_of(op) == no_code) return std::nullopt;
  return reduction{code_of(part), code_of(op), size_of(type) / size_of(part)};
}

#define CONVENE_NCCL_FUNCTIONS(X)                                                                 \
  X(make_id, ncclGetUniqueId, result(unique_id*))                                                 \
  X(init, ncclCommInitRankConfig, result(handle*, int, unique_id, int, init_config*))             \
  X(split, ncclCommSplit, result(handle, int, int, handle*, init_config*))                        \
  X(destroy, ncclCommDestroy, result(handle))                                                     \
  X(abort, ncclCommAbort, result(handle))                                                         \
  X(get_state, ncclCommGetAsyncError, result(handle, result*))                                    \
  X(describe, ncclGetErrorString, const char*(result))                                            \
  X(last_error, ncclGetLastError, const char*(handle))                                            \
  X(group_start, ncclGroupStart, result())                                                        \
  X(group_end, ncclGroupEnd, result())                                                            \
  X(all_reduce, ncclAllReduce,                                                                    \
    result(const void*, void*, std::size_t, int, int, handle, cuda_stream))                       \
  X(reduce, ncclReduce,                                                                           \
    result(const void*, void*, std::size_t, int, int, int, handle, cuda_stream))                  \
  X(reduce_scatter, ncclReduceScatter,                                                            \
    result(const void*, void*, std::size_t, int, int, handle, cuda_stream))                       \
  X(broadcast, ncclBroadcast,                                                                     \
    result(const void*, void*, std::size_t, int, int, handle, cuda_stream))                       \
  X(all_gather, ncclAllGather, result(const void*, void*, std::size_t, int, handle, cuda_stream)) \
  X(send, ncclSend, result(const void*, std::size_t, int, int, handle, cuda_stream))              \
  X(recv, ncclRecv, result(void*, std::size_t, int, int, handle, cuda_stream))

/// Pointers to NCCL's functions, resolved once for the process.
struct api {
  /// Loads NCCL from `path`, or as `cuda::library` says. It needs no driver. Throws `exception`.
  static const api& load(const std::string& path);

  explicit api(const cuda::library& file);

  /// Returns `in_progress`, `success` or an error. No other call on `raw` may overlap it.
  result state_of(handle raw) const;

  /// Makes `calls` as one NCCL group, and returns the first error.
  template <class Calls>
  result as_group(Calls calls) const {
    if (const result code = group_start(); is_error(code)) return code;
    const result code = calls();
    // End the NCCL group even after an error, or this thread's later launches would join it.
    const result ended = group_end();
    return is_error(code) ? code : ended;
  }

  /// The error for a result that is neither `success` nor `in_progress`.
  error failure(result code, std::string_view action) const;

  CONVENE_NCCL_FUNCTIONS(CONVENE_DECLARE_FUNCTION)

  result (*revoke)(handle, int) = nullptr;  ///< Null before NCCL 2.28.7.
};

}  // namespace convene::nccl
