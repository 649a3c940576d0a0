#include "cuda/runtime.hpp"

#include <fmt/format.h>

namespace convene::cuda {

const runtime& runtime::load(const std::string& path) { return load_once<runtime>(source, path); }

runtime::runtime(const library& file) {
  constexpr int least = 12050;  // The first with cudaGetDriverEntryPointByVersion.
  status (*get_version)(int*) = nullptr;
  file.resolve(get_version, "cudaRuntimeGetVersion");
  // Some runtimes fail this call without a driver. `gpu::open` reports that more clearly.
  if (get_version(&version) == success && version < least)
    file.reject_version(name_version(version), name_version(least));
  CONVENE_CUDA_FUNCTIONS(CONVENE_RESOLVE_FUNCTION)
}

std::string name_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace convene::cuda
