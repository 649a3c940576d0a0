#pragma once

// Tensors from and to PyTorch, NumPy, JAX and others, with no copy. Only a program that looks
// inside DLPack's structs needs its header, in any version and before or after this one.

#include <convene/strided_view.hpp>
#include <convene/tensor.hpp>
#include <convene/tensor_view.hpp>

struct DLManagedTensor;           // NOLINT(readability-identifier-naming): DLPack's name
struct DLManagedTensorVersioned;  // NOLINT(readability-identifier-naming)

namespace convene {
namespace detail {

/// Matches `DLTensor`, which is a typedef of an unnamed struct and so cannot be forward-declared.
template <class T>
concept dl_tensor = requires(T described) {
  described.dtype.lanes;
  described.byte_offset;
};

tensor_view view_dl_tensor(const void* described);
strided_view view_strided_dl_tensor(const void* described);

}  // namespace detail

/// What the side that takes a tensor may do to its elements.
enum class dlpack_access { read_write, read_only };

/// A tensor with the memory of `managed`, which it takes over **even if it throws**. The deleter is
/// called once: before the throw, or else on whichever thread drops the tensor's last copy.
///
/// Pinned memory is the host's, and managed memory is its GPU's. `float8_e4m3` is DLPack's
/// `float8_e4m3fn`, as in CUDA. It does not wait for work on a GPU. A `tensor` is always writable,
/// so one that is flagged read-only is taken only with `read_only`, the promise not to write it.
///
/// Throws `exception`:
/// - `unsupported` for a strided tensor, another major version than 1, several lanes, or a dtype or
///   device that convene lacks. The stride of an extent of 1 does not matter, nor does any in an
///   empty tensor.
/// - `invalid_argument` for a null pointer, extents that `shape` rejects, a negative GPU index,
///   elements past the end of the address space, or a read-only tensor with `read_write`.
tensor from_dlpack(DLManagedTensorVersioned* managed,
                   dlpack_access access = dlpack_access::read_write);
tensor from_dlpack(DLManagedTensor* managed);

/// A view of a `DLTensor`, which stays its owner's. It throws as `from_dlpack` does.
template <detail::dl_tensor Described>
tensor_view view_dlpack(const Described& described) {
  return detail::view_dl_tensor(&described);
}

/// As `from_dlpack` and `view_dlpack`, for a tensor with any strides, negative and zero included.
/// The result of `from_dlpack_strided` keeps the memory alive, as do the views that are made of it.
strided_view from_dlpack_strided(DLManagedTensorVersioned* managed,
                                 dlpack_access access = dlpack_access::read_write);
strided_view from_dlpack_strided(DLManagedTensor* managed);

template <detail::dl_tensor Described>
strided_view view_dlpack_strided(const Described& described) {
  return detail::view_strided_dl_tensor(&described);
}

/// Shares the memory of `source` until the result's deleter is called, which its consumer must do
/// once, on any thread. It does not wait for work on a GPU. Throws `exception` (`invalid_argument`)
/// if `source` wraps a null pointer or a dtype that is not one, and `unsupported` for an indexed
/// one.
[[nodiscard]] DLManagedTensorVersioned* to_dlpack(tensor source,
                                                  dlpack_access access = dlpack_access::read_write);

/// As `to_dlpack`, for consumers from before DLPack 1.0.
[[nodiscard]] DLManagedTensor* to_dlpack_unversioned(tensor source);

}  // namespace convene
