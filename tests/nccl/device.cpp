#include "nccl/device.hpp"

#include <deque>
#include <mutex>
#include <thread>

#include "cuda/library.hpp"
#include "stand_in/control.hpp"

namespace convene::test {
namespace {

constexpr int any_direction = 4;  // cudaMemcpyDefault

const cuda::library& runtime_file() {
  static const cuda::library file(cuda::runtime::source, "");
  return file;
}

struct stand_in_calls {
  stand_in_calls() {
    try {
      runtime_file().resolve(set, "stand_in_set");
      runtime_file().resolve(get, "stand_in_get");
      runtime_file().resolve(mark, "stand_in_mark_loop");
    } catch (const exception&) {
      mark = nullptr;
    }
  }

  decltype(&stand_in_set) set = nullptr;
  decltype(&stand_in_get) get = nullptr;
  decltype(&stand_in_mark_loop) mark = nullptr;
};

const stand_in_calls& stand_in() {
  static const stand_in_calls calls;
  return calls;
}

}  // namespace

const extra_calls& cuda_calls() {
  static const extra_calls calls = [] {
    extra_calls found;
    runtime_file().resolve(found.copy, "cudaMemcpyAsync");
    runtime_file().resolve(found.call_on_host, "cudaLaunchHostFunc");
    runtime_file().resolve(found.begin_capture, "cudaStreamBeginCapture");
    runtime_file().resolve(found.end_capture, "cudaStreamEndCapture");
    runtime_file().resolve(found.destroy_graph, "cudaGraphDestroy");
    runtime_file().resolve(found.instantiate_graph, "cudaGraphInstantiate");
    runtime_file().resolve(found.destroy_executable, "cudaGraphExecDestroy");
    runtime_file().resolve(found.current_device, "cudaGetDevice");
    return found;
  }();
  return calls;
}

int gpu_count() try {
  int count = 0;
  return cuda::runtime::load("").device_count(&count) == cuda::success ? count : 1;
} catch (const exception&) {
  return 1;
}

device gpu_of(const communicator& group) {
  return device::cuda(group.members()[static_cast<std::size_t>(group.rank())] % gpu_count());
}

config gpu_config(int first) {
  config settings;
  settings.cuda_device = first;
  return settings;
}

bool on_stand_in() { return stand_in().mark != nullptr; }
bool mark_loop(bool is_loop) { return on_stand_in() && stand_in().mark(is_loop ? 1 : 0) != 0; }

void set_knob(const char* name, device where, long value) {
  stand_in().set(name, where.index(), value);
}

long counter(const char* name, device where) { return stand_in().get(name, where.index()); }

test_stream::test_stream(device where) : where_(where) {
  const using_gpu gpu(where_);
  gpu.check(gpu->api.create_stream(&stream_, cuda::non_blocking_stream, 0));
}

test_stream::~test_stream() {
  resume();
  const using_gpu gpu(where_);
  gpu->api.synchronize(stream_);
  gpu->api.destroy_stream(stream_);
}

void test_stream::stall(std::chrono::milliseconds limit) {
  // Never freed: a GPU that has failed may skip the function, or leave it running.
  static std::mutex mutex;
  static auto& all = *new std::deque<stall_state>;
  const std::lock_guard lock(mutex);
  stall_ = &all.emplace_back();
  stall_->limit = limit;
  const auto wait = [](void* argument) {
    stall_state& state = *static_cast<stall_state*>(argument);
    const auto end = std::chrono::steady_clock::now() + state.limit;
    while (!state.resumed && std::chrono::steady_clock::now() < end)
      std::this_thread::sleep_for(1ms);
    state.expired = !state.resumed;
  };
  using_gpu(where_).check(cuda_calls().call_on_host(stream_, wait, stall_));
}

void test_stream::copy(const tensor& to, const tensor& from) const {
  const using_gpu gpu(where_);
  gpu.check(cuda_calls().copy(to.data(), from.data(), to.size_bytes(), any_direction, stream_));
}

tensor upload(const_tensor_view values, device where) {
  const using_gpu gpu(where);
  tensor made(values.dtype(), values.shape(), where);
  gpu.check(cuda_calls().copy(made.data(), values.data(), made.size_bytes(), any_direction, {}));
  gpu.check(gpu->api.synchronize(nullptr));
  return made;
}

void download(tensor_view to, const_tensor_view from, cuda_stream stream) {
  const using_gpu gpu(from.device());
  gpu.check(cuda_calls().copy(to.data(), from.data(), to.size_bytes(), any_direction, stream));
  gpu.check(gpu->api.synchronize(stream));
}

tensor filled(int value, device where, std::size_t count) {
  const std::vector values(count, value);
  return upload(values, where);
}

std::optional<int> value_of(const tensor& data, cuda_stream stream) {
  std::vector<int> values(data.size());
  download(values, data, stream);
  return values == std::vector(values.size(), values[0]) ? std::optional(values[0]) : std::nullopt;
}

step expect_gpus_usable(communicator group) {
  const tensor data = filled(group.rank() + 1, gpu_of(group));
  co_await group.all_reduce(data, data);
  EXPECT(value_of(data) == group.size() * (group.size() + 1) / 2);
}

}  // namespace convene::test
