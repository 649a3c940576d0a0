#include "transfer/devices.hpp"

#include "cuda/gpu.hpp"
#include "tensor/memory.hpp"
#include "transfer/access.hpp"

namespace convene::transfer {

clearance clear(const comm::engine& host, std::span<const const_tensor_view> tensors,
                const options& opts, tensor_use use) {
  clearance result;
  if (tensors.empty() || tensors.front().device().is_host()) return result;
  result.after = opts.after;
  if (host.has_users_backend()) {
    result.stream = opts.stream;
    return result;
  }
  try {
    if (host.gpu() == nullptr) {
      core::raise(errc::unsupported, "the tensors are on {}, but config::cuda_device is not set",
                  to_string(tensors.front().device()));
    }
    result.recorded = host.gpu()->admit(tensors, opts, use.reduced, use.just_allocated);
  } catch (const std::exception&) {
    result.refusal = core::to_error(std::current_exception());
  }
  return result;
}

clearance clear(const comm::engine& host, std::span<const tensor> tensors, const options& opts,
                tensor_use use) {
  if (tensors.empty() || tensors.front().device().is_host()) return {};
  try {
    return clear(host, std::vector<const_tensor_view>(tensors.begin(), tensors.end()), opts, use);
  } catch (const std::bad_alloc&) {
    clearance refused;
    refused.refusal = core::out_of_memory();
    return refused;
  }
}

clearance clear(const comm::engine& host, const intake& terms, const options& opts) {
  const std::optional<bundle>& targets = access::terms_of(terms).targets;
  return targets ? clear(host, targets->tensors(), opts) : clearance();
}

void order_after(const comm::engine& host, const clearance& ready, const options& opts) {
  const cuda::gpu& gpu = cuda::gpu::open(host.cuda_device().value_or(0));
  const cuda::gpu::visit here(gpu);
  cuda::require_shared(opts.stream);
  gpu.require_live(opts.stream);
  gpu.wait_on(opts.stream, ready.recorded ? ready.recorded.get() : ready.after);
}

tensor allocate(const comm::engine& host, dtype type, const shape& extents, bool on_gpu,
                const options& opts) {
  if (!on_gpu) return kernels::uninitialised(type, extents);
  if (const auto index = host.cuda_device())
    return {type, extents, device::cuda(*index), opts.stream};
  core::raise(errc::unsupported,
              "tensors cannot be allocated on a GPU without config::cuda_device");
}

comm::step& start_moving(errand& e, detail::request args, const clearance& ready,
                         std::vector<backends::preparation::piece> pieces, comm::step_terms terms) {
  args.opts.after = ready.after;
  args.opts.stream = ready.stream.value_or(args.opts.stream);
  if (e.host.gpu() != nullptr && (args.in.where.is_cuda() || args.out.where.is_cuda())) {
    auto prepared = std::make_shared<backends::preparation>();
    prepared->input = ready.recorded;
    prepared->pieces = std::move(pieces);
    terms.prepared = std::move(prepared);
  }
  return e.start(std::move(args), std::move(terms));
}

}  // namespace convene::transfer
