#include "cuda/gpu.hpp"

#include <future>
#include <map>

#include "core/failure.hpp"

namespace convene::cuda {
namespace {

std::string why_no_devices(const runtime& api, status result) {
  int driver = 0;
  api.driver_version(&driver);
  if (result == stub_driver) return "the NVIDIA driver is missing: libcuda.so.1 is only a stub";
  if (result != insufficient_driver) return fmt::format("CUDA says: {}", api.describe(result));
  if (driver == 0) return "the NVIDIA driver is missing: there is no libcuda.so.1";
  return fmt::format("the NVIDIA driver is too old for this runtime: it supports CUDA {}",
                     name_version(driver));
}

void require_device(const runtime& api, int index) {
  int count = 0;
  if (const status result = api.device_count(&count); result != success) {
    const std::string reason = why_no_devices(api, result);
    api.take_last_error();
    core::raise(errc::unsupported, "cannot use cuda:{}: {}", index, reason);
  }
  if (index >= 0 && index < count) return;
  core::raise(errc::invalid_argument, "cannot use cuda:{}: this process sees {} GPU{}", index,
              count, count == 1 ? "" : "s");
}

}  // namespace

void require_shared(cuda_stream stream) {
  if (reinterpret_cast<std::uintptr_t>(stream) != per_thread_stream) return;
  core::raise(errc::invalid_argument,
              "cudaStreamPerThread would mean another thread's stream here");
}

gpu::device_guard::device_guard(const gpu& target) noexcept : gpu_(target) {
  gpu_.context_.get_current(&previous_);
  if (previous_ != gpu_.context_.own) gpu_.context_.set_current(gpu_.context_.own);
  gpu_.api.exchange_capture_mode(&capture_mode_);
}

gpu::device_guard::~device_guard() {
  gpu_.api.exchange_capture_mode(&capture_mode_);
  if (previous_ != gpu_.context_.own) gpu_.context_.set_current(previous_);
}

gpu& gpu::open(int index, const std::string& runtime_path) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, gpu>;
  const runtime& api = runtime::load(runtime_path);
  std::unique_lock lock(mutex);
  if (const auto found = all.find(index); found != all.end()) return found->second;
  lock.unlock();

  require_device(api, index);
  // `make_context` changes its thread's current device, so it runs on a temporary thread.
  const driver_context made =
      std::async(std::launch::async, [&] { return gpu(api, index, {}).make_context(); }).get();
  lock.lock();
  return all.try_emplace(index, api, index, made).first->second;
}

gpu::driver_context gpu::make_context() const {
  const auto resolve = [this]<class Function>(Function*& function, const char* name) {
    void* address = nullptr;
    check(api.driver_function(name, &address, 12000, 0, nullptr), "looking into the driver");
    if (address == nullptr) core::raise(errc::unsupported, "the NVIDIA driver has no {}", name);
    function = reinterpret_cast<Function*>(address);
  };
  driver_context made;
  adopt_thread();
  resolve(made.get_current, "cuCtxGetCurrent");
  resolve(made.set_current, "cuCtxSetCurrent");
  made.get_current(&made.own);
  return made;
}

void gpu::adopt_thread() const {
  check(api.set_device(index), "cudaSetDevice");
  int mode = relaxed_capture;
  api.exchange_capture_mode(&mode);
}

error gpu::outcome(status result, std::string_view action) const {
  if (result == success) return {};
  api.take_last_error();
  return core::failure(result == out_of_memory ? errc::limit_exceeded : errc::backend_failure,
                       "{} on cuda:{}: {} (CUDA error {})", action, index, api.describe(result),
                       result);
}

void gpu::check(status result, std::string_view action) const {
  if (result != success) throw exception(outcome(result, action));
}

pooled_event gpu::record(cuda_stream stream) {
  cuda_event handle = nullptr;
  if (const std::lock_guard lock(mutex_); !spare_.empty()) {
    handle = spare_.back();
    spare_.pop_back();
  }
  if (handle == nullptr) check(api.create_event(&handle, untimed_event), "cudaEventCreate");
  pooled_event event(handle, [this](cuda_event used) {
    const std::lock_guard lock(mutex_);
    spare_.push_back(used);
  });
  const status result = api.record(handle, stream);
  if (result == invalid_handle) {
    api.take_last_error();
    core::raise(errc::invalid_argument, "the stream is not one of cuda:{}", index);
  }
  check(result, "cudaEventRecord");
  return event;
}

void gpu::wait_on(cuda_stream stream, cuda_event event) const {
  check(api.wait_for_event(stream, event, 0), "cudaStreamWaitEvent");
}

void gpu::copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                    std::size_t width, std::size_t rows, cuda_stream stream) const {
  check(api.copy_2d(to, to_pitch, from, from_pitch, width, rows, inferred_direction, stream),
        "cudaMemcpy2DAsync");
}

void gpu::trim_events(std::size_t keep) {
  std::vector<cuda_event> surplus;
  if (const std::lock_guard lock(mutex_); spare_.size() > keep) {
    surplus.assign(spare_.begin() + static_cast<std::ptrdiff_t>(keep), spare_.end());
    spare_.resize(keep);
  }
  for (cuda_event event : surplus) api.destroy_event(event);
}

void gpu::require_own(const void* data, std::string_view name) const {
  pointer_attributes found;
  check(api.attributes_of(&found, data), "cudaPointerGetAttributes");
  const bool on_device = found.type == pointer_attributes::on_device;
  if (found.type == pointer_attributes::managed || (on_device && found.device == index)) return;
  core::raise(errc::invalid_argument, "the {} is said to be on cuda:{}, but {} is {}", name, index,
              data, on_device ? fmt::format("on cuda:{}", found.device) : "not on a GPU");
}

void gpu::require_live(cuda_stream stream) const {
  int capture = not_capturing;
  const status result = api.is_capturing(stream, &capture);
  if (const error e = outcome(result, "cudaStreamIsCapturing"); e && result != implicit_capture)
    throw exception(e);
  if (result == success && capture == not_capturing) return;
  core::raise(errc::invalid_argument, "the stream {} being captured into a CUDA graph",
              result == success ? "is" : "is the default one, and waits for one that is");
}

/// CUDA's default pool returns its free memory at every synchronisation, and is the user's to set.
memory_pool gpu::pool() {
  const std::lock_guard lock(pool_mutex_);
  if (pool_ != nullptr) return pool_;
  const pool_properties properties{.device = index};
  memory_pool made = nullptr;
  check(api.create_pool(&made, &properties), "cudaMemPoolCreate");
  std::uint64_t keep = UINT64_MAX;
  check(api.set_pool_attribute(made, pool_release_threshold, &keep), "cudaMemPoolSetAttribute");
  return pool_ = made;
}

void gpu::release_cached_memory() {
  const device_guard here(*this);
  check(api.trim_pool(pool(), 0), "cudaMemPoolTrimTo");
}

std::shared_ptr<void> gpu::allocate(std::size_t bytes, cuda_stream stream) {
  const device_guard here(*this);
  require_shared(stream);
  require_live(stream);
  void* data = nullptr;
  if (const status result = api.allocate(&data, bytes, pool(), stream); result != success)
    check(result, fmt::format("allocating {} bytes", bytes));
  std::shared_ptr<void> owner(data, [this, stream](void* unused) {
    {
      const std::lock_guard lock(mutex_);
      allocations_.erase(reinterpret_cast<std::uintptr_t>(unused));
    }
    const device_guard there(*this);
    if (api.deallocate(unused, stream) != success) api.take_last_error();
  });
  check(api.fill(data, 0, bytes, stream), "cudaMemsetAsync");
  {
    const std::lock_guard lock(mutex_);
    allocations_.insert_or_assign(reinterpret_cast<std::uintptr_t>(data),
                                  allocation{bytes, stream});
  }
  return owner;
}

bool gpu::is_allocated_on(cuda_stream stream, const void* data) const {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::lock_guard lock(mutex_);
  const auto next = allocations_.upper_bound(address);
  if (next == allocations_.begin()) return false;
  const auto& [start, found] = *std::prev(next);
  return address - start < found.bytes && found.stream == stream;
}

bool gpu::try_wait_on(cuda_stream stream, cuda_event event) const try {
  require_live(stream);
  wait_on(stream, event);
  return true;
} catch (const exception&) {
  return false;
}

}  // namespace convene::cuda
