#include "transfer/devices.hpp"

#include "cuda/gpu.hpp"
#include "tensor/memory.hpp"
#include "transfer/access.hpp"

namespace convene::transfer {

readiness prepare_tensors(const comm::engine& engine, std::span<const const_tensor_view> tensors,
                          const options& opts, tensor_use use) {
  readiness result;
  if (tensors.empty() || tensors.front().device().is_host()) return result;
  result.after = opts.after;
  if (engine.offloader.users_backend()) {
    result.gpu_stream = opts.stream;
    return result;
  }
  try {
    if (!engine.offloader.has_gpu()) {
      core::raise(errc::unsupported, "the tensors are on {}, but config::cuda_device is not set",
                  to_string(tensors.front().device()));
    }
    result.recorded =
        engine.offloader.prepare_tensors(tensors, opts, use.reduced, use.just_allocated);
  } catch (const std::exception&) {
    result.failure = core::to_error(std::current_exception());
  }
  return result;
}

readiness prepare_tensors(const comm::engine& engine, std::span<const tensor> tensors,
                          const options& opts, tensor_use use) {
  if (tensors.empty() || tensors.front().device().is_host()) return {};
  try {
    return prepare_tensors(engine, std::vector<const_tensor_view>(tensors.begin(), tensors.end()),
                           opts, use);
  } catch (const std::bad_alloc&) {
    readiness failed;
    failed.failure = core::out_of_memory();
    return failed;
  }
}

readiness prepare_tensors(const comm::engine& engine, const intake& terms, const options& opts) {
  const std::optional<bundle>& targets = access::terms_of(terms).targets;
  return targets ? prepare_tensors(engine, targets->tensors(), opts) : readiness();
}

void order_after(const comm::engine& engine, const readiness& ready, const options& opts) {
  const cuda::gpu& gpu = cuda::gpu::open(engine.settings.cuda_device.value_or(0));
  const cuda::gpu::device_guard here(gpu);
  cuda::require_shared(opts.stream);
  gpu.require_live(opts.stream);
  gpu.wait_on(opts.stream, ready.recorded ? ready.recorded.get() : ready.after);
}

tensor allocate(const comm::engine& engine, dtype type, const shape& extents, bool on_gpu,
                const options& opts) {
  if (!on_gpu) return kernels::uninitialised(type, extents);
  if (const auto index = engine.settings.cuda_device)
    return {type, extents, device::cuda(*index), opts.stream};
  core::raise(errc::unsupported,
              "tensors cannot be allocated on a GPU without config::cuda_device");
}

comm::sub_op& start_moving(composed_op& op, detail::op_args args, const readiness& ready,
                           std::vector<comm::piece> pieces, comm::sub_op_options extra) {
  args.opts.after = ready.after;
  args.opts.stream = ready.gpu_stream.value_or(args.opts.stream);
  return op.start(std::move(args), ready.recorded, std::move(pieces), std::move(extra));
}

}  // namespace convene::transfer
