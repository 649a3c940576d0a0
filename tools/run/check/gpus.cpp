// NVIDIA's libraries, loaded as the NCCL backend loads them.

#include <dlfcn.h>

#include "core/failure.hpp"
#include "cuda/gpu.hpp"
#include "nccl/api.hpp"
#include "probes.hpp"

namespace convene::run::probes {

std::string cuda_driver() {
  int version = 0;
  try {
    cuda::runtime::load({}).driver_version(&version);
  } catch (const exception&) {
    // With no runtime to ask, ask the driver itself.
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    void* ask = driver == nullptr ? nullptr : dlsym(driver, "cuDriverGetVersion");
    if (ask != nullptr) reinterpret_cast<int (*)(int*)>(ask)(&version);
  }
  if (version == 0) throw std::runtime_error("there is no working libcuda.so.1");
  return "it supports CUDA " + cuda::name_version(version);
}

std::string cuda_runtime() {
  const int version = cuda::runtime::load({}).version;
  return version == 0 ? "it loads" : "version " + cuda::name_version(version);
}

std::string gpus() {
  int count = 0;
  // Opening a GPU allocates memory on it, so do that only to get the reason why there is none.
  if (cuda::runtime::load({}).device_count(&count) != cuda::success || count == 0)
    cuda::gpu::open(0, {});
  return fmt::format("{} visible", count);
}

std::string nccl() {
  nccl::api::load({});
  static constexpr std::array sonames{"libnccl.so.2"};
  int (*ask)(int*) = nullptr;
  cuda::library({"NCCL", "CONVENE_NCCL", sonames}, {}).resolve(ask, "ncclGetVersion");
  int version = 0;
  ask(&version);
  return fmt::format("version {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace convene::run::probes
