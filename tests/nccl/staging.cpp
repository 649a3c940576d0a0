// Runs the contract suite on device tensors without rewriting it. The linker sends every operation
// that a scenario initiates here, where its host buffers are copied to the GPU and back. An
// operation whose buffers are on a GPU already is left as it is.

#include <cstring>
#include <mutex>

#include "comm/comm_handle.hpp"
#include "nccl/device.hpp"

namespace convene::test {

using start_function = void(detail::comm_handle&, detail::comm_call&,
                            const asio::cancellation_slot&);

// The library's `detail::start`, and what stands in for it.
start_function real_start asm("__real_" CONVENE_START_SYMBOL);
start_function staged_start asm("__wrap_" CONVENE_START_SYMBOL);

namespace {

/// Passes cancellations on, and records a dropped `pending`, whose host buffers may be gone.
struct relay {
  std::mutex mutex;
  bool dropped = false;
  asio::cancellation_signal signal;
};

class staged final : public detail::comm_call {
 public:
  staged(detail::comm_call& original, int rank, device where)
      : comm_call(detail::op_args(original.args)), original_(original) {
    const bool in = args.reads_input(rank) && !args.in.omitted();
    const bool out = args.uses_output(rank) && !args.out.omitted();
    const std::size_t in_bytes = in ? args.in.bytes() : 0;
    out_bytes_ = out ? args.out.bytes() : 0;

    // Buffers that overlap keep their distance. Only a reduction's must be aligned.
    const auto distance =
        static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(args.out.data) -
                                    reinterpret_cast<std::uintptr_t>(args.in.data));
    const bool overlap = in_bytes > 0 && out_bytes_ > 0 && std::cmp_less(distance, in_bytes) &&
                         std::cmp_less(-distance, out_bytes_);
    const std::size_t shift =
        is_reduction(args.kind) ? 0 : reinterpret_cast<std::uintptr_t>(args.in.data) % 8;
    const std::size_t in_at = guard + shift + (overlap ? out_bytes_ : 0);
    out_at_ =
        in_at + (overlap ? static_cast<std::size_t>(distance) : (in_bytes / guard + 2) * guard);
    image_.assign(std::max(in_at + in_bytes, out_at_ + out_bytes_) + guard, std::byte{0xA5});
    if (out_bytes_ > 0) std::memcpy(&image_[out_at_], args.out.data, out_bytes_);
    if (in_bytes > 0) std::memcpy(&image_[in_at], args.in.data, in_bytes);

    block_ = upload(image_, where);
    auto* base = static_cast<std::byte*>(block_.data());
    if (in) args.in.data = base + in_at, args.in.where = where;
    if (out) args.out.data = base + out_at_, args.out.where = where;
    if (args.kind == detail::op_kind::broadcast && rank == args.peer) out_bytes_ = 0;
  }

  void complete() override {
    original_.result = result;
    std::vector<std::byte> after(image_.size());
    download(after, block_);
    if (const std::lock_guard lock(link->mutex); !result && !link->dropped && out_bytes_ > 0)
      std::memcpy(original_.args.out.data, &after[out_at_], out_bytes_);
    std::memcpy(&image_[out_at_], &after[out_at_], out_bytes_);
    EXPECT_IN("on the GPU, outside the output", after == image_);
    release().complete();
  }

  void destroy() noexcept override { release().destroy(); }

  const std::shared_ptr<relay> link = std::make_shared<relay>();

 private:
  static constexpr std::size_t guard = 64;

  /// Frees the device memory, so that the stand-in reports any later use of it.
  detail::comm_call& release() noexcept {
    detail::comm_call& original = original_;
    delete this;
    return original;
  }

  detail::comm_call& original_;
  std::vector<std::byte> image_;
  tensor block_;
  std::size_t out_at_ = 0;
  std::size_t out_bytes_ = 0;
};

}  // namespace

void staged_start(detail::comm_handle& comm, detail::comm_call& op,
                  const asio::cancellation_slot& slot) {
  const detail::op_kind kind = op.args.kind;
  if (!staging_on_gpu || !suits_backend(kind) || op.args.internal ||
      kind == detail::op_kind::barrier || op.args.in.where.is_cuda() || op.args.out.where.is_cuda())
    return real_start(comm, op, slot);
  const mesh::group& ranks = *comm.state->ranks;
  auto* proxy =
      new staged(op, ranks.rank(), device::cuda(ranks.peer_of(ranks.rank()) % gpu_count()));
  if (asio::cancellation_slot outer = slot; outer.is_connected()) {
    outer.assign([link = proxy->link](asio::cancellation_type type) {
      if (const std::lock_guard lock(link->mutex); detail::is_dropping()) link->dropped = true;
      link->signal.emit(type);
    });
  }
  const std::shared_ptr<relay> link = proxy->link;
  real_start(comm, *proxy, link->signal.slot());
}

}  // namespace convene::test
