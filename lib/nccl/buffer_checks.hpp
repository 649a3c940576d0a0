#pragma once

// The checks of device buffers that need no call to CUDA. Each throws `exception`.

#include <convene/detail/op_args.hpp>

#include "core/failure.hpp"
#include "nccl/api.hpp"

namespace convene::nccl {

inline bool has_input(const detail::op_args& args, int rank) noexcept {
  return args.reads_input(rank) && args.in.count > 0;
}

inline bool has_output(const detail::op_args& args, int rank) noexcept {
  return args.uses_output(rank) && args.out.count > 0;
}

/// `what` is the buffer's name in the error, and `gpu` is this rank's.
template <class Byte>
void check_view(const detail::buffer<Byte>& view, bool reduced, std::string_view what, device gpu) {
  if (view.where != gpu) {
    core::raise(errc::invalid_argument, "the {} is on {}, but this rank's GPU is {}", what,
                to_string(view.where), to_string(gpu));
  }
  // A misaligned access would fault in the kernel, and leave the CUDA context unusable for good.
  const std::size_t element = size_of(part_of(view.type));
  if (reduced && element > 0 && reinterpret_cast<std::uintptr_t>(view.data) % element != 0) {
    core::raise(errc::invalid_argument, "the {} is not aligned to its {}-byte elements", what,
                element);
  }
}

inline void check_buffers(const detail::op_args& args, int rank, device gpu) {
  const dtype type = args.in.omitted() && args.uses_output(rank) ? args.out.type : args.in.type;
  if (is_reduction(args.kind) && !reduction_for(type, args.opts.op)) {
    core::raise(errc::unsupported, "{} cannot be reduced with {} on a GPU", to_string(type),
                to_string(args.opts.op));
  }
  if (has_input(args, rank)) check_view(args.in, is_reduction(args.kind), "input", gpu);
  if (has_output(args, rank)) check_view(args.out, is_reduction(args.kind), "output", gpu);
}

}  // namespace convene::nccl
