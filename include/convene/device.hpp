#pragma once

#include <string>

struct CUstream_st;     // NOLINT(readability-identifier-naming): CUDA's name
struct CUevent_st;      // NOLINT(readability-identifier-naming)
struct CUgraphExec_st;  // NOLINT(readability-identifier-naming)

namespace convene {

/// Where a tensor's memory is. The default is the host.
class device {
 public:
  constexpr device() noexcept = default;

  static constexpr device host() noexcept { return {}; }
  static constexpr device cuda(int index) noexcept { return device(index); }

  constexpr bool is_host() const noexcept { return !cuda_; }
  constexpr bool is_cuda() const noexcept { return cuda_; }

  /// The CUDA device's index; 0 for the host.
  constexpr int index() const noexcept { return index_; }

  friend constexpr bool operator==(device, device) noexcept = default;

 private:
  constexpr explicit device(int index) noexcept : cuda_(true), index_(index) {}

  bool cuda_ = false;
  int index_ = 0;
};

/// "host", or for instance "cuda:0".
std::string to_string(device where);

/// The same types as `cudaStream_t`, `cudaEvent_t` and `cudaGraphExec_t`, without CUDA's headers.
using cuda_stream = CUstream_st*;
using cuda_event = CUevent_st*;
using cuda_graph_exec = CUgraphExec_st*;

}  // namespace convene
