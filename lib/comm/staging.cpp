#include "comm/staging.hpp"

#include <sys/mman.h>

namespace convene::comm {
namespace {

/// A large block comes fresh from the kernel, and faulting it in by small pages would take several
/// times as long as the copies do.
void prefer_huge_pages(std::span<std::byte> memory) noexcept {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  void* first = memory.data();
  std::size_t size = memory.size();
  if (size > 2 * huge_page && std::align(huge_page, huge_page, first, size) != nullptr)
    madvise(first, size / huge_page * huge_page, MADV_HUGEPAGE);
}

}  // namespace

staging::staging(core::pool& pool, detail::op_args& args, int rank) {
  detail::op_extras& extras = args.extras.edit();
  const auto cursor_for = [&extras](const auto& buffer, const kernels::layout* layout) {
    return layout != nullptr
               ? kernels::buffer_cursor(buffer.data, layout, buffer.bytes(), extras.layouts.skipped)
               : kernels::buffer_cursor();
  };
  if (args.reads_input(rank)) input_ = cursor_for(args.in, extras.layouts.in);
  if (args.uses_output(rank)) output_ = cursor_for(args.out, extras.layouts.out);
  // Validation lets two buffers of one size begin at one address only if they are the same view.
  const bool is_in_place = args.in.data == args.out.data && input_.size() == output_.size();
  const std::size_t output_at = is_in_place ? 0 : input_.size();
  memory_.emplace(pool, output_at + output_.size());
  prefer_huge_pages(*memory_);
  packed_output_ = memory_->data() + output_at;

  if (input_.size() > 0) args.in.data = memory_->data();
  if (output_.size() > 0) args.out.data = packed_output_;
  if (args.kind == detail::op_kind::broadcast && rank == args.peer) std::swap(input_, output_);
  extras.layouts = {};
}

bool staging::pack_some() noexcept {
  const std::size_t size = std::min(input_.step_bytes(), input_.remaining());
  input_.pack(memory_->data() + input_.offset(), size);
  input_.advance(size);
  return input_.remaining() == 0;
}

bool staging::unpack_some() noexcept {
  const std::size_t size = std::min(output_.step_bytes(), output_.remaining());
  output_.unpack({packed_output_ + output_.offset(), size}, output_.size() > kernels::cached_bytes);
  output_.advance(size);
  return output_.remaining() == 0;
}

}  // namespace convene::comm
