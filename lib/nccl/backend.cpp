// The engine's side of NCCL: it checks operations, queues them for launch, and polls their events.

#include "nccl/backend.hpp"

#include <unordered_map>

#include "core/failure.hpp"
#include "core/threads.hpp"
#include "nccl/buffer_checks.hpp"
#include "nccl/group_communicators.hpp"

namespace convene::nccl {
namespace {

class nccl_backend final : public backends::device_backend {
 public:
  explicit nccl_backend(const settings& chosen)
      : settings_(chosen), launch_thread_(launch_thread::share(chosen.device)) {}

  std::string_view name() const override { return "nccl"; }

  /// Refuses a reduction that NCCL lacks, and a `reproducible` one, since NCCL folds in whatever
  /// order suits the topology.
  bool supports(const arguments& args) const override {
    return !is_reduction(backends::op_kind_of(args.kind)) ||
           (!args.opts.reproducible && reduction_for(args.in.dtype(), args.opts.op));
  }

  void open(const group& joined) override {
    groups_.try_emplace(joined.id, *launch_thread_, settings_, this, joined.rank,
                        static_cast<int>(joined.members.size()));
  }

  void close(const group& left) noexcept override { groups_.erase(left.id); }

  void prepare(const detail::op_args& args, int rank, backends::preparation& result) override {
    check_buffers(args, rank, where());
    launch_thread_->wake();
    if (args.opts.after != nullptr) return;

    cuda::gpu& device = gpu();
    const cuda::gpu::device_guard here(device);
    device.require_live(args.opts.stream);
    if (has_input(args, rank)) device.require_own(args.in.data, "input");
    if (has_output(args, rank)) device.require_own(args.out.data, "output");
    result.input = device.record(args.opts.stream);
  }

  std::shared_ptr<CUevent_st> prepare_tensors(std::span<const const_strided_view> tensors,
                                              const options& opts, bool reduced,
                                              bool allocated) override {
    for (const const_strided_view& t : tensors)
      check_view(detail::buffer<const std::byte>(t), reduced, "tensor", where());
    if (opts.after != nullptr && !allocated) return nullptr;

    cuda::gpu& device = gpu();
    const cuda::gpu::device_guard here(device);
    device.require_live(opts.stream);
    for (const const_strided_view& t : tensors) {
      if (!t.empty()) device.require_own(t.data(), "tensor");
    }
    return device.record(opts.stream);
  }

  void start(const operation& op) override {
    const task_ptr started = groups_.at(op.group).make_task(op);
    if (!started->prepared.is_setup() && settings_.polling == polling_kind::loop) {
      if (in_flight_.empty()) next_poll_ = awaited_since_ = core::clock::now();
      in_flight_.push_back(started);
    }
    started->prepared.task = started;
    launch_thread_->submit(started);
  }

  void cancel(const operation& op) noexcept override {
    core::retry_allocation([&] { abort(op.group); });
  }

  void abort(std::uint64_t broken) override {
    const error cause(errc::aborted, "its group has broken");
    groups_.at(broken).for_each([&](const auto& comm) { comm->fail(cause); });
  }

  backends::buffer_use try_release_buffers(const operation& op,
                                           const backends::preparation& prepared) override {
    const auto t = std::static_pointer_cast<task>(prepared.task.lock());
    // A transfer to this rank itself may be queued behind the setup of its communicator.
    const bool is_set_up =
        t && (t->launched() || t->comm->current_stage() == communicator::stage::ready);
    if (!is_set_up || prepared.is_setup()) return backends::buffer_use::by_kernel;
    const cuda::gpu& device = *t->comm->gpu;
    const cuda::gpu::device_guard here(device);
    if (!t->launched()) {
      const bool waits = t->awaits_input() || launch_thread_->awaits_producer();
      return waits ? backends::buffer_use::by_producer : backends::buffer_use::by_kernel;
    }
    const auto is_on_stream = [&](const const_tensor_view& buffer) {
      return buffer.empty() || device.is_allocated_on(op.opts.stream, buffer.data());
    };
    // The default stream is never made to wait, since every blocking stream would wait with it.
    if (op.opts.stream != nullptr && op.opts.after == nullptr && prepared.pieces.empty() &&
        prepared.transfers.empty() && is_on_stream(op.in) && is_on_stream(op.out) &&
        device.try_wait_on(op.opts.stream, t->event())) {
      return backends::buffer_use::none;
    }
    return t->awaits_producer() ? backends::buffer_use::by_producer
                                : backends::buffer_use::by_kernel;
  }

  void abort_blockers_later(std::uint64_t broken, bool serves_world) override {
    groups_.at(broken).for_each(
        [&](const auto& comm) { launch_thread_->abort_blockers_later(comm, serves_world); });
  }

  /// Kernels run in order, so this stops at the first task whose kernel has not run.
  bool poll() override {
    if (in_flight_.empty()) return false;
    const core::time_point now = core::clock::now();
    if (now < next_poll_) return false;
    const std::size_t before = in_flight_.size();
    auto it = in_flight_.begin();
    for (int most = 64; most > 0 && it != in_flight_.end(); --most) {
      const std::shared_ptr<task> t = it->lock();
      const bool done = !t || t->finished() || t->comm->failed();
      if (!done && !has_run(*t)) break;
      it = done || t->try_succeed() ? in_flight_.erase(it) : it + 1;
    }
    if (in_flight_.size() < before) awaited_since_ = now;
    next_poll_ = now + polling_pause(now - awaited_since_);
    return in_flight_.size() < before;
  }

  core::time_point next_poll() const override {
    return in_flight_.empty() ? core::never : next_poll_;
  }

  backends::shared_order& order() override { return launch_thread_->order; }

  const std::shared_ptr<communicator>& whole(std::uint64_t of) { return groups_.at(of).whole(); }

 private:
  bool has_run(task& t) const {
    if (!t.launched() || launch_thread_->polls_for_all()) return false;
    const cuda::gpu::device_guard here(*t.comm->gpu);
    return t.has_run();
  }

  cuda::gpu& gpu() {
    if (gpu_.load() == nullptr) gpu_ = &cuda::gpu::open(settings_.device, settings_.cudart_library);
    return *gpu_.load();
  }

  convene::device where() const noexcept { return device::cuda(settings_.device); }

  const settings settings_;
  const std::shared_ptr<launch_thread> launch_thread_;
  std::atomic<cuda::gpu*> gpu_{nullptr};
  std::unordered_map<std::uint64_t, group_communicators> groups_;  // By their ids.
  std::deque<std::weak_ptr<task>> in_flight_;  // The launch thread owns unfinished tasks.
  core::time_point awaited_since_;             // When the wait for the oldest task began.
  core::time_point next_poll_;
};

}  // namespace

std::shared_ptr<backends::device_backend> make_backend(const settings& chosen) {
  return std::make_shared<nccl_backend>(chosen);
}

std::shared_ptr<communicator> make_queue(backends::device_backend& backend, std::uint64_t group,
                                         const warm_up_plan& plan) {
  std::shared_ptr<communicator> made = dynamic_cast<nccl_backend&>(backend).whole(group);
  made->queue = plan;
  return made;
}

std::future<error> load_libraries(const settings& chosen) {
  const auto outcome = std::make_shared<std::promise<error>>();
  std::future<error> loaded = outcome->get_future();
  core::run_detached("convene-nccl", [chosen, outcome, exit_delay = core::delay_exit()] {
    try {
      cuda::gpu::open(chosen.device, chosen.cudart_library);
      api::load(chosen.nccl_library);
      outcome->set_value({});
    } catch (...) {
      outcome->set_value(core::to_error(std::current_exception()));
    }
  });
  return loaded;
}

}  // namespace convene::nccl
