// Bundles and the user's streams. These run on real GPUs too.

#include <convene/allocating.hpp>
#include <convene/channel.hpp>
#include <convene/object_store.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

/// One tensor that is packed and one that is not.
bundle both_sizes(int value, device where) {
  return bundle().add("small", filled(value, where)).add("large", filled(value, where, 20000));
}

bool is_all(const bundle& got, int value) {
  const auto right = [&](const tensor& each) { return value_of(each) == value; };
  return got.size() == 2 && std::ranges::all_of(got.tensors(), right);
}

/// Queues a copy that is made in a while.
void copy_late(test_stream& stream, const bundle& to, const bundle& from) {
  stream.stall(10ms);
  for (std::size_t i = 0; i < to.size(); ++i) stream.copy(to.at(i), from.at(i));
}

GPU_SCENARIO(bundles_follow_their_streams) {
  enum way { sent, received, broadcast, written, stored, reduced };
  const device gpu = gpu_of(world);
  const bundle sevens = both_sizes(7, gpu);
  const channel ch(world, 0, 0, {last_rank(world)});
  const object_store store(world);
  const pending<> serving = store.serve(eager);
  for (const way how : std::array{sent, sent, received, broadcast, written, stored, reduced}) {
    const bundle value = both_sizes(0, gpu);
    const bundle room = both_sizes(0, gpu);
    const intake terms = intake::into(room);
    test_stream stream(gpu);
    copy_late(stream, value, how == received ? room : sevens);
    const options late{.stream = stream};
    pending<> sending;
    pending<bundle> receiving;
    if (how == sent || how == received) {
      sending = how == sent ? send_bundle(world, value, next_rank(world), late, eager)
                            : send_bundle(world, sevens, next_rank(world), eager);
      receiving =
          recv_bundle(world, previous_rank(world), terms, how == sent ? options() : late, eager);
    } else if (how == broadcast) {
      receiving =
          broadcast_bundle(world, value, 0, terms, world.rank() == 0 ? late : options(), eager);
    } else if (how == written) {
      if (world.rank() == 0) sending = ch.write(value, late, eager);
      if (world.rank() == last_rank(world)) receiving = ch.read(terms, eager);
    } else if (how == stored) {
      object_ref ref = store.put(value, late);
      co_await world.broadcast(std::as_writable_bytes(std::span(&ref, 1)), 0);
      receiving = store.get(ref, terms, eager);
    } else {
      const std::vector<tensor> sums = co_await all_reduce_list(world, value.tensors(), late);
      EXPECT(value_of(sums.at(0)) == 7 * world.size() && value_of(sums.at(1)) == 7 * world.size());
    }
    if (receiving) {
      const bundle got = co_await receiving.wait();
      EXPECT_IN(std::to_string(how), is_all(got, 7));
    }
    if (sending) co_await sending.wait();
    // What was queued before the receive saw the targets as they were.
    if (how == received) EXPECT(is_all(value, 0));
    co_await world.barrier();
  }
}

GPU_SCENARIO(a_bundle_on_the_wrong_device_is_rejected) {
  const device gpu = gpu_of(world);
  const bundle good = both_sizes(7, gpu);
  const bundle host = zeros_like(device::host(), good);
  const object_store store(world);
  const auto claiming = [&](const tensor& memory, device where) {
    const tensor_view view(memory.data(), memory.dtype(), memory.shape(), where);
    return bundle().add("large", good.at("large")).add("small", tensor(view, nullptr));
  };
  const std::array bad{claiming(host.at("small"), gpu), claiming(good.at(0), device::cuda(99))};
  for (const bundle& value : bad) {
    const error e = co_await outcome_of(send_bundle(world, value, next_rank(world)));
    EXPECT_ERROR(e, errc::invalid_argument, "send_bundle");
    EXPECT(thrown_by([&] { store.put(value); }) == errc::invalid_argument);
  }
  // Those made no offer, so these match.
  const std::array<std::pair<bundle, bundle>, 3> pairs{
      {{good, host}, {host, good}, {good, both_sizes(0, gpu)}}};
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const pending<> sending = send_bundle(world, pairs[i].first, next_rank(world), eager);
    const intake unusable = intake::into(bad[i % 2]);
    const error early = co_await error_of(recv_bundle(world, previous_rank(world), unusable));
    EXPECT_ERROR(early, errc::invalid_argument, "recv_bundle");  // It leaves the offer.
    const intake terms = intake::into(pairs[i].second);
    const error received = co_await error_of(recv_bundle(world, previous_rank(world), terms));
    const error sent = co_await outcome_of(sending.wait());
    EXPECT_IN(received.message(), i < 2 ? received == errc::mismatch : !received);
    EXPECT_IN(sent.message(), sent.code() == received.code());
  }
  EXPECT(is_all(pairs[2].second, 7) && is_all(good, 7));
  if (world.size() == 1) co_return;
  const tensor& either = world.rank() == 0 ? host.at("small") : good.at("small");
  const error e = co_await error_of(all_gather_tensor(world, either));
  EXPECT_ERROR(e, errc::mismatch, "GPU");
}

}  // namespace
}  // namespace convene::test
