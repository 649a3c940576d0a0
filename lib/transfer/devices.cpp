#include "transfer/devices.hpp"

#include "cuda/gpu.hpp"
#include "tensor/memory.hpp"
#include "transfer/access.hpp"

namespace convene::transfer {

readiness prepare_tensors(const comm::engine& engine, std::span<const const_strided_view> tensors,
                          const options& opts, tensor_use use) {
  readiness result;
  if (tensors.empty() || tensors.front().device().is_host()) return result;
  result.after = opts.after;
  try {
    const comm::offloader& offloader = engine.offloader;
    if (!offloader.has_gpu() && !offloader.users_backend()) {
      core::raise(errc::unsupported, "the tensors are on {}, but config::cuda_device is not set",
                  to_string(tensors.front().device()));
    }
    for (const const_strided_view& t : tensors) {
      if (t.is_contiguous()) continue;
      const std::string name = "a view of shape " + to_string(t.shape());
      if (const error e = offloader.check_on_gpu(*kernels::layout_of(t), name)) throw exception(e);
    }
    if (offloader.users_backend()) {
      result.gpu_stream = opts.stream;
    } else {
      result.recorded = offloader.prepare_tensors(tensors, opts, use.reduced, use.just_allocated);
    }
  } catch (const std::exception&) {
    result.failure = core::to_error(std::current_exception());
  }
  return result;
}

readiness prepare_tensors(const comm::engine& engine, const detail::buffer_list& buffers,
                          const options& opts, tensor_use use, std::size_t first) {
  if (first == buffers.size() || buffers[first].device().is_host()) return {};
  try {
    std::vector<const_strided_view> views;
    views.reserve(buffers.size() - first);
    for (std::size_t i = first; i < buffers.size(); ++i) views.emplace_back(buffers.view(i));
    return prepare_tensors(engine, views, opts, use);
  } catch (const std::bad_alloc&) {
    readiness failed;
    failed.failure = core::out_of_memory();
    return failed;
  }
}

readiness prepare_tensors(const comm::engine& engine, const bundle& value, const options& opts) {
  return prepare_tensors(engine, access::buffers_of(value), opts);
}

readiness prepare_tensors(const comm::engine& engine, const intake& terms, const options& opts) {
  const std::optional<bundle>& targets = access::terms_of(terms).targets;
  return targets ? prepare_tensors(engine, *targets, opts) : readiness();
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
