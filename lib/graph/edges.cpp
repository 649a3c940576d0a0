#include "graph/edges.hpp"

#include "core/codec.hpp"
#include "tensor/recycler.hpp"
#include "transfer/access.hpp"

namespace convene::graphs {

std::optional<error_marker> error_marker::read(const bundle& value) {
  core::decoder in(value.metadata());
  error_marker m;
  m.execution = in.get<std::uint64_t>();
  m.why.step = in.get<std::uint64_t>();
  m.why.cause = in.get_error();
  if (!in.finished() || !value.empty()) return std::nullopt;
  return m;
}

bundle error_marker::pack() const {
  return bundle().set_metadata(core::encoder().put(execution).put(why.step).put(why.cause).bytes());
}

intake recycling_intake() {
  return transfer::access::allocated_on_host_by(
      [memory = std::make_shared<kernels::recycler>()](const manifest::entry& entry) {
        return memory->take(entry.dtype, entry.shape);
      });
}

bundle out_edge::pack(tensor&& value) {
  if (last.empty() || last.at(0).dtype != value.dtype() || last.at(0).shape != value.shape() ||
      last.on_gpu() != value.device().is_cuda()) {
    last = bundle().add({}, value).manifest();
  }
  std::vector<tensor> tensors;
  tensors.push_back(std::move(value));
  return transfer::access::assemble(last, std::move(tensors), -1);
}

}  // namespace convene::graphs
