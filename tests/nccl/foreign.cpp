// One launch order beside another user of NCCL, such as PyTorch. Ranks that differ in the order
// deadlock on the stand-in, as they do on a GPU with NCCL_LAUNCH_ORDER_IMPLICIT=1.

#include <future>

#include "nccl/api.hpp"
#include "nccl/queues.hpp"
#include "nccl/two_ranks.hpp"

namespace convene::test {
namespace {

/// A blocking communicator that launches on its caller's thread, as PyTorch's does.
class foreign_nccl {
 public:
  explicit foreign_nccl(device where) : stream(where), where_(where) {}

  step open(communicator world) {
    nccl::unique_id id;
    co_await off_the_loop([&] {
      nccl_ = &nccl::api::load("");
      if (world.rank() == 0) EXPECT(nccl_->make_id(&id) == nccl::success);
    });
    co_await world.broadcast(tensor_view(&id, dtype::uint8, shape(sizeof id)), 0);
    const tensor data = filled(0, where_);
    co_await off_the_loop([&] {
      nccl::init_config config{.blocking = 1};
      settle(nccl_->init(&raw_, world.size(), id, world.rank(), &config));
      all_reduce(data);
      using_gpu(where_)->api.synchronize(stream);
    });
    co_await world.barrier();
  }

  step close(communicator world) {
    co_await world.barrier();
    co_await off_the_loop([this] { nccl_->abort(raw_); });
  }

  void all_reduce(const tensor& data) const {
    const using_gpu gpu(where_);
    settle(nccl_->all_reduce(data.data(), data.data(), data.size(), nccl::code_of(dtype::int32),
                             nccl::code_of(reduce_op::sum), raw_, stream));
  }

  step synchronize() const {
    co_await off_the_loop([this] { using_gpu(where_)->api.synchronize(stream); });
  }

  const test_stream stream;

 private:
  void settle(nccl::result code) const {
    while (code == nccl::in_progress) code = nccl_->state_of(raw_);
    EXPECT(code == nccl::success);
  }

  template <class Work>
  step off_the_loop(Work work) const {
    std::future<void> done = std::async(std::launch::async, [this, &work] {
      const using_gpu gpu(where_);
      work();
    });
    while (done.wait_for(0s) != std::future_status::ready) co_await pause(1ms);
    done.get();
  }

  device where_;
  const nccl::api* nccl_ = nullptr;
  nccl::handle raw_ = nullptr;
};

/// Each rank is late at other times.
step stagger(const communicator& world, int round) {
  return pause((world.rank() + round) % 3 * 500us);
}

GPU_SCENARIO(another_library_launches_inside_a_turn) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_queue(world, {.max_bytes = 0});
  foreign_nccl other(gpu);
  co_await other.open(world);
  std::vector<step> users;
  users.push_back([](communicator group) -> step {
    for (int round = 0; round < 20; ++round) {
      co_await stagger(group, round);
      co_await expect_gpus_usable(group);
    }
  }(world));
  users.push_back([](communicator group, device_queue turns, foreign_nccl& library) -> step {
    for (int round = 0; round < 20; ++round) {
      const tensor data = filled(round, gpu_of(group));
      turn held = co_await turns.take_turn({.stream = library.stream});
      co_await stagger(group, round + 1);
      library.all_reduce(data);
      co_await held.finish();
      EXPECT(value_of(data) == round * group.size());
    }
  }(world, queue, other));
  co_await together(std::move(users));
  co_await other.close(world);
}

GPU_SCENARIO(another_library_alternates_with_operations_that_are_enqueued) {
  const device gpu = gpu_of(world);
  foreign_nccl other(gpu);
  co_await other.open(world);
  for (int round = 0; round < 10; ++round) {
    const tensor data = filled(round, gpu);
    other.all_reduce(data);
    const pending<> ours = world.all_reduce(data, data, {.stream = other.stream}, eager);
    co_await stagger(world, round);
    co_await ours.enqueued(other.stream);
    other.all_reduce(data);
    co_await ours.wait();
    co_await other.synchronize();
    EXPECT(value_of(data) == round * world.size() * world.size() * world.size());
  }
  co_await other.close(world);
}

/// Shows that the two scenarios above can fail.
GPU_SCENARIO(opposite_orders_deadlock_until_the_timeout) {
  if (!on_stand_in() || world.size() == 1) co_return;
  const communicator group = co_await world.split(0, 0);
  co_await expect_gpus_usable(group);
  foreign_nccl other(gpu_of(world));
  co_await other.open(world);
  const tensor theirs = filled(1, gpu_of(world));
  const tensor ours = filled(1, gpu_of(world));
  const test_stream idle(gpu_of(world));
  const long kernels = counter("kernels", gpu_of(world));
  if (world.rank() == 0) {
    other.all_reduce(theirs);
    co_await until_counter("kernels", gpu_of(world), kernels + 1);
  }
  const options opts{.timeout = 1s, .stream = idle};
  const pending<> sum = group.all_reduce(ours, ours, opts, eager);
  co_await until_counter("kernels", gpu_of(world), kernels + 1);
  if (world.rank() != 0) {
    co_await sum.enqueued(idle);
    other.all_reduce(theirs);
  }
  const error e = co_await outcome_of(sum.wait());
  EXPECT_IN(e.message(), e.message().find("timed out after 1 s") != std::string::npos);
  co_await other.synchronize();
  co_await other.close(world);
}

}  // namespace
}  // namespace convene::test
