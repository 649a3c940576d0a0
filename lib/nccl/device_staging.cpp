#include "nccl/device_staging.hpp"

#include <algorithm>

#include "tensor/copies_2d.hpp"

namespace convene::nccl {
namespace {

constexpr std::size_t staged_alignment = 256;

}  // namespace

bool device_staging::is_needed(const backends::preparation& prepared) noexcept {
  const auto is_strided = [](const auto& part) { return part.layout != nullptr; };
  return prepared.layouts.any() || std::ranges::any_of(prepared.pieces, is_strided) ||
         std::ranges::any_of(prepared.transfers, is_strided);
}

/// Sets the address of each strided buffer, in a fixed order, to `replace(cursor, is_output)`.
template <class Replace>
void device_staging::replace_each(Replace replace) {
  const detail::buffer_layouts& layouts = prepared.layouts;
  // The root of a broadcast is given its one buffer as the input.
  const auto* const of_input = op.kind == operation_kind::broadcast ? layouts.out : layouts.in;
  if (of_input != nullptr && !op.in.empty()) {
    op.in = {replace({op.in.data(), of_input, op.in.size_bytes(), layouts.skipped}, false),
             op.in.dtype(), op.in.shape(), op.in.device()};
  }
  if (layouts.out != nullptr && !op.out.empty()) {
    op.out = {replace({op.out.data(), layouts.out, op.out.size_bytes(), layouts.skipped}, true),
              op.out.dtype(), op.out.shape(), op.out.device()};
  }
  for (backends::preparation::piece& p : prepared.pieces) {
    if (p.layout == nullptr) continue;
    const std::size_t size = p.count * size_of(op.in.dtype());
    if (op.in.empty()) {
      p.out = replace({p.out, p.layout, size}, true);
    } else {
      p.in = replace({p.in, p.layout, size}, false);
    }
  }
  for (batch::entry& each : prepared.transfers) {
    if (each.layout != nullptr)
      each.data = replace({each.data, each.layout, each.view().size_bytes()}, !each.is_send);
  }
}

device_staging::device_staging(backend::operation original, backends::preparation how)
    : op(std::move(original)), prepared(std::move(how)) {
  replace_each([this](const kernels::buffer_cursor& strided, bool is_output) -> void* {
    buffers_.push_back({strided, bytes_, is_output});
    bytes_ += (strided.size() + staged_alignment - 1) / staged_alignment * staged_alignment;
    return nullptr;
  });
}

void device_staging::bind(void* memory) {
  memory_ = static_cast<std::byte*>(memory);
  auto next = buffers_.begin();
  replace_each([&](const kernels::buffer_cursor& /*unused*/, bool /*is_output*/) -> void* {
    return memory_ + next++->offset;
  });
}

bool device_staging::has_outputs() const noexcept {
  return std::ranges::any_of(buffers_, &staged_buffer::is_output);
}

void device_staging::pack(const cuda::gpu& gpu, cuda_stream stream) const {
  for (const staged_buffer& buffer : buffers_) {
    if (buffer.is_output) continue;
    std::byte* packed = memory_ + buffer.offset;
    kernels::for_each_2d_copy(buffer.strided, [&](const std::byte* first, std::size_t pitch,
                                                  std::size_t width, std::size_t rows) {
      gpu.copy_rows(packed, width, first, pitch, width, rows, stream);
      packed += width * rows;
    });
  }
}

void device_staging::unpack(const cuda::gpu& gpu, cuda_stream stream) const {
  for (const staged_buffer& buffer : buffers_) {
    if (!buffer.is_output) continue;
    const std::byte* packed = memory_ + buffer.offset;
    kernels::for_each_2d_copy(buffer.strided, [&](std::byte* first, std::size_t pitch,
                                                  std::size_t width, std::size_t rows) {
      gpu.copy_rows(first, pitch, packed, width, width, rows, stream);
      packed += width * rows;
    });
  }
}

}  // namespace convene::nccl
