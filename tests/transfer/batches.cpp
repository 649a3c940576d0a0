// `send_recv`, on the host and on a GPU.

#include <algorithm>

#include <convene/send_recv.hpp>

#include "nccl/device.hpp"

namespace convene::test {
namespace {

/// Tensors of int32 that all have one value, on the host or on a GPU.
struct place {
  tensor make(int value, std::size_t count) const {
    if (where.is_cuda()) return filled(value, where, count);
    tensor made(dtype::int32, shape(count));
    std::ranges::fill(made.as<int>(), value);
    return made;
  }

  bool holds(const tensor& data, int value) const {
    if (where.is_cuda()) return value_of(data) == value;
    return std::ranges::count(data.as<int>(), value) == std::ssize(data.as<int>());
  }

  device where;
};

/// Each rank sends every rank two tensors, all before any receive, which alone would deadlock.
step exchange_with_all(communicator world, place small, place large) {
  std::vector<tensor> sent;
  std::vector<tensor> taken;
  batch transfers;
  for (int peer = 0; peer < world.size(); ++peer) {
    transfers.send(sent.emplace_back(large.make(100 * world.rank() + peer, 300'000)), peer);
    transfers.send({}, peer);
    transfers.send(sent.emplace_back(small.make(-world.rank(), 3)), peer);
  }
  for (int peer = 0; peer < world.size(); ++peer) {
    transfers.recv(taken.emplace_back(large.make(1, 300'000)), peer).recv({}, peer);
    transfers.recv(taken.emplace_back(small.make(1, 3)), peer);
  }
  co_await send_recv(world, transfers);
  for (int peer = 0; peer < world.size(); ++peer) {
    const auto first = static_cast<std::size_t>(peer) * 2;
    EXPECT(large.holds(taken[first], 100 * peer + world.rank()));
    EXPECT(small.holds(taken[first + 1], -peer));
  }
}

/// Only the first and the last rank have anything to move.
step exchange_between_two(communicator world, place in) {
  const int last = world.size() - 1;
  const tensor sent = in.make(world.rank() + 1, 1000);
  const tensor taken = in.make(0, 1000);
  const bool takes_part = world.rank() == 0 || world.rank() == last;
  batch transfers;
  if (takes_part) transfers.recv(taken, last - world.rank()).send(sent, last - world.rank());
  co_await send_recv(world, transfers);
  EXPECT(in.holds(taken, takes_part ? last - world.rank() + 1 : 0));
}

step expect_mismatches(communicator world, place in) {
  const int last = world.size() - 1;
  const tensor sent = in.make(1, 4);
  const std::array taken{in.make(0, 4), in.make(0, 5)};
  for (const bool is_missing : std::array{false, true}) {
    batch transfers;
    if (world.rank() == 0) transfers.send(sent, last).send(sent, last);
    if (world.rank() == last) transfers.recv(taken[0], 0);
    if (world.rank() == last && !is_missing) transfers.recv(taken[1], 0);
    const error e = co_await outcome_of(send_recv(world, transfers));
    EXPECT_ERROR(e, errc::mismatch, "send_recv: entry 2 of rank 0 sends 4 int32");
    EXPECT_ERROR(e, errc::mismatch, is_missing ? "has no receive for it" : "receives 5 int32");
    EXPECT(in.holds(taken[0], 0));
  }
  co_await exchange_between_two(world, in);
}

HOST_SCENARIO(a_batch_moves_its_transfers_together) {
  co_await exchange_with_all(world, {}, {});
  co_await exchange_between_two(world, {});
  co_await send_recv(world, batch());
}

HOST_SCENARIO(batches_that_differ_write_nothing) { co_await expect_mismatches(world, {}); }

HOST_SCENARIO(a_batch_matches_no_plain_transfer) {
  const std::array sent{7};
  std::array taken{0};
  const pending<> receiving = world.recv(taken, previous_rank(world), eager);
  co_await exchange_with_all(world, {}, {});
  co_await world.send(sent, next_rank(world));
  co_await receiving.wait();
  EXPECT(taken[0] == 7);
}

HOST_SCENARIO(a_bad_batch_fails_on_every_rank) {
  std::array<int, 8> data{};
  const std::span all(data);
  const int last = world.size() - 1;
  const std::vector<std::pair<batch, std::string>> cases{
      {batch().send(data, 0).send(data, -1), "entry 2 of the batch: the peer is -1"},
      {batch().recv(tensor_view(nullptr, dtype::int32, shape(1)), 0), "entry 1 of the batch: "},
      {batch().send(all, 0).send(all.first(1), 0).recv(all.last(1), 0),
       "entries 1 and 3 of the batch overlap"}};
  for (const auto& [bad, text] : cases) {
    const batch given = world.rank() == last ? bad : batch();
    const error e = co_await outcome_of(send_recv(world, given));
    EXPECT_ERROR(e, errc::invalid_argument, text);
    EXPECT(names_only(e, last));
  }
  co_await expect_usable(world);

  batch full;
  error refusal;
  try {
    while (true) full.send(data, 0);
  } catch (const exception& e) {
    refusal = e.error();
  }
  EXPECT_ERROR(refusal, errc::limit_exceeded, "at most 128 sends and receives");
  EXPECT(full.entries().size() == batch::max_size);
}

HOST_SCENARIO(a_batch_times_out_for_an_absent_rank) {
  const int last = world.size() - 1;
  if (world.rank() != last) {
    const error e = co_await outcome_of(send_recv(world, batch(), {.timeout = 50ms}));
    EXPECT(e == errc::timed_out);
  }
  co_await report_to(world, last);
  if (world.rank() == last && last > 0) co_await outcome_of(send_recv(world, batch()));
  co_await exchange_between_two(world, {});
}

GPU_SCENARIO(a_batch_moves_device_tensors) {
  const place gpu{gpu_of(world)};
  co_await exchange_with_all(world, gpu, gpu);
  co_await exchange_with_all(world, {}, gpu);
  co_await exchange_between_two(co_await world.split(0, -world.rank()), gpu);
  co_await expect_mismatches(world, gpu);
}

GPU_SCENARIO(a_batch_follows_its_stream) {
  const device gpu = gpu_of(world);
  const tensor source = filled(7, gpu);
  const tensor sent = filled(0, gpu);
  const tensor taken = filled(0, gpu);
  const batch shift = batch().send(sent, next_rank(world)).recv(taken, previous_rank(world));
  co_await send_recv(world, shift);
  test_stream producer(gpu);
  producer.stall(100ms);
  producer.copy(sent, source);
  const options opts{.stream = producer};
  co_await send_recv(world, shift, opts);
  EXPECT_IN("after the producer", value_of(taken) == 7);
}

}  // namespace
}  // namespace convene::test
