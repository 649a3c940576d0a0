// Strided views in every operation, against the serial oracle. Each end has a layout of its own.

#include <convene/all_to_all_rows.hpp>
#include <convene/allocating.hpp>
#include <convene/channel.hpp>
#include <convene/keyed.hpp>
#include <convene/object_store.hpp>
#include <convene/send_recv.hpp>

#include "contract/trial.hpp"
#include "transfer/scattered.hpp"

namespace convene::test {
namespace {

/// A shape for `count` elements. A GPU's has few rows, since the stand-in copies slowly.
shape some_shape(std::size_t count, std::uint64_t seed) {
  return staging_on_gpu && count > 500 ? shape(2, 3, count / 6) : random_shape(count, seed);
}

scattered some_view(const communicator& world, dtype type, std::uint64_t seed, const bytes& like,
                    bool is_filled) {
  return {world, type, some_shape(like.size() / size_of(type), seed), mix(seed),
          is_filled ? like : bytes()};
}

SCENARIO(every_collective_takes_views) {
  std::uint64_t round = 0;
  for (const op_kind kind : data_collectives) {
    for (const std::size_t count : std::array<std::size_t, 3>{
             12, 60, 24'000 / static_cast<std::size_t>(world.size()) / 12 * 12}) {
      const int root = static_cast<int>(++round) % world.size();
      const trial t(
          world, {.kind = kind, .count = count, .type = dtype::int64, .root = root, .seed = round});
      const bytes input = t.input();
      const bytes output = t.expected_output();
      const bool is_source = kind == op_kind::broadcast && world.rank() == root;
      const bool in_place = kind == op_kind::all_reduce && count != 60;
      const std::uint64_t seed = seed_on(world.rank(), round);
      const scattered in = some_view(world, dtype::int64, seed, input, true);
      const scattered out = some_view(world, dtype::int64, seed + 1, output, is_source);
      co_await t.operation(in.view(), in_place ? in.view() : out.view());
      const bool gets = !in_place && (world.rank() == root ||
                                      (kind != op_kind::reduce && kind != op_kind::gather));
      EXPECT_IN(t.description(),
                in.has(in_place ? output : input) && out.has(gets ? output : bytes()));
    }
  }
}

SCENARIO(a_piece_of_a_view_is_in_place) {
  const auto rank = static_cast<std::size_t>(world.rank());
  const auto size = static_cast<std::size_t>(world.size());
  std::vector<bytes> inputs(size);
  for (std::size_t r = 0; r < size; ++r) inputs[r] = random_bytes(size * 24, r);
  const scattered whole(world, dtype::int32, shape(size, 2, 3), rank, inputs[rank]);
  const strided_view own = slice(whole.view(), 0, rank, rank + 1);
  co_await world.reduce_scatter(whole.view(), own);
  co_await world.all_gather(own, whole.view());
  EXPECT(whole.has(fold(dtype::int32, reduce_op::sum, inputs)));
}

SCENARIO(sends_and_batches_take_views) {
  constexpr std::array<std::size_t, 6> counts{0, 6, 60, 2'400, 9'000, 72'000};
  for (std::uint64_t round = 0; round < 2 * counts.size(); ++round) {
    const dtype type = round < counts.size() ? dtype::uint8 : dtype::float64;
    const std::size_t size = counts[round % counts.size()] * size_of(type);
    const bytes sent = random_bytes(size, seed_on(world.rank(), round));
    const scattered in = some_view(world, type, seed_on(world.rank(), round), sent, true);
    const scattered out = some_view(world, type, seed_on(world.rank(), round) + 1, sent, false);
    if (mix(round) % 3 == 0) {
      co_await send_recv(
          world, batch().send(in.view(), next_rank(world)).recv(out.view(), previous_rank(world)));
    } else {
      const pending<> sending = world.send(in.view(), next_rank(world), eager);
      co_await world.recv(out.view(), previous_rank(world));
      co_await sending.wait();
    }
    EXPECT_IN(std::to_string(round),
              in.has(sent) && out.has(random_bytes(size, seed_on(previous_rank(world), round))));
  }
}

/// The receiver reads such a message in the sender's memory, if the link allows that.
HOST_SCENARIO(a_view_receives_from_contiguous_memory) {
  constexpr std::size_t size = 240'000;
  for (std::uint64_t round = 0; round < 4; ++round) {
    const tensor sent = round < 2 ? world.allocate(dtype::int64, shape(size / 8))
                                  : tensor(dtype::int64, shape(size / 8));
    std::memcpy(sent.data(), random_bytes(size, round).data(), size);
    const scattered out(world, dtype::int64, shape(5, 6, size / 240), round);
    const pending<> sending = world.send(sent, next_rank(world), eager);
    co_await world.recv(out.view(), previous_rank(world));
    co_await sending.wait();
    EXPECT(out.has(random_bytes(size, round)));
  }
}

/// A bundle of views with the given shapes, whose elements depend only on `contents`.
struct scattered_bundle {
  scattered_bundle(const communicator& world, const std::vector<shape>& shapes, std::uint64_t seed,
                   std::optional<std::uint64_t> contents = {}) {
    entries.reserve(shapes.size());
    for (const shape& extents : shapes) {
      const std::size_t i = entries.size();
      entries.emplace_back(
          world, dtype::int64, extents, seed + i,
          contents ? random_bytes(8 * extents.elements(), *contents + i) : bytes());
      if (contents && i % 2 == 0)
        value.add(std::to_string(i), const_strided_view(entries[i].view()));
      if (!contents || i % 2 == 1) value.add(std::to_string(i), entries[i].view());
    }
  }

  bool has(std::uint64_t contents) const {
    return std::ranges::all_of(entries, [&](const scattered& entry) {
      return entry.has(random_bytes(entry.view().size_bytes(), contents++));
    });
  }

  std::vector<scattered> entries;
  bundle value;
};

std::vector<shape> small_shapes() { return {shape(3, 4), shape(), shape(2, 0), shape(2, 3, 5)}; }
std::vector<shape> mixed_shapes() {
  return {shape(3, 4), shape(7, 3, 700), shape(4, 5), shape(9, 600)};
}

/// Whether `got` has plain tensors with the elements of a `scattered_bundle`.
bool is_dense_copy(const communicator& world, const bundle& got, std::uint64_t contents) {
  return !got.empty() && std::ranges::all_of(got.tensors(), [&](const tensor& t) {
    return holds(home_of(world), t,
                 tensor_of(random_bytes(t.size_bytes(), contents++), t.dtype(), t.shape()));
  });
}

SCENARIO(bundles_and_targets_take_views) {
  for (std::uint64_t round = 0; round < 4; ++round) {
    const scattered_bundle sent(world, mixed_shapes(), seed_on(world.rank(), round), round);
    const scattered_bundle room(world, mixed_shapes(), seed_on(world.rank(), round + 9));
    const intake targets = intake::into(room.value);
    if (round == 0) {
      co_await broadcast_bundle(world, sent.value, 0, targets);
      EXPECT(world.rank() == 0 || room.has(round));
      continue;
    }
    const pending<> sending = send_keyed(world, "key", sent.value, next_rank(world), eager);
    const intake terms =
        round == 1 ? targets : (round == 2 ? intake::allocated() : targets.only("1", "2"));
    const bundle got = co_await recv_keyed(world, "key", any_rank, terms);
    co_await sending.wait();
    EXPECT(sent.has(round));
    EXPECT(round != 1 ||
           (room.has(round) && got.view("1").data() == room.entries[1].view().data()));
    EXPECT(round != 2 || is_dense_copy(world, got, round));
    EXPECT(round != 3 ||
           (room.entries[0].has({}) && room.entries[2].has(random_bytes(160, round + 2))));
  }
}

/// A part of a large tensor begins in the middle of a block.
HOST_SCENARIO(a_list_of_blocks_is_one_entry_however_large) {
  if (world.size() != 2) co_return;
  constexpr std::size_t block = 300'007;
  std::vector<std::int64_t> ids(30);
  for (std::size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<std::int64_t>(i * (world.rank() == 0 ? 7 : 11) % 31);
  const tensor pool(dtype::uint8, shape(31, block));
  const bytes sent = random_bytes(ids.size() * block, 1);
  const auto block_at = [&](std::size_t i) {
    return pool.as<std::byte>().data() + ids[i] * std::int64_t{block};
  };
  bundle value;
  value.add("kv", blocks(pool, ids));
  if (world.rank() == 0) {
    for (std::size_t i = 0; i < ids.size(); ++i) std::memcpy(block_at(i), &sent[i * block], block);
    co_await send_bundle(world, value, 1);
    co_return;
  }
  const bundle got = co_await recv_bundle(world, 0, intake::into(value));
  EXPECT(got.size() == 1 && got.manifest().at(0).shape == shape(30, block));
  for (std::size_t i = 0; i < ids.size(); ++i)
    EXPECT(std::memcmp(block_at(i), &sent[i * block], block) == 0);
}

SCENARIO(channels_and_the_store_take_views) {
  std::vector<int> everyone(static_cast<std::size_t>(world.size()));
  std::iota(everyone.begin(), everyone.end(), 0);
  const channel ch(world, 1, 0, everyone);
  for (std::uint64_t round = 0; round < 6; ++round) {
    // The second of two values with one entry travels with no manifest.
    const std::vector<shape> shapes =
        round < 2 ? small_shapes() : (round < 4 ? mixed_shapes() : std::vector{shape(4, 5)});
    const scattered_bundle sent(world, shapes, round, round);
    const scattered_bundle room(world, shapes, seed_on(world.rank(), round));
    std::vector<pending<>> writes;
    if (world.rank() == 0) writes.push_back(ch.write(sent.value, eager));
    const intake terms = round % 2 == 0 ? intake::allocated() : intake::into(room.value);
    const bundle got = co_await ch.read(terms);
    co_await wait_all(writes);
    EXPECT_IN(std::to_string(round),
              round % 2 == 0 ? is_dense_copy(world, got, round) : room.has(round));
  }

  const object_store store(world);
  const pending<> serving = store.serve(eager);
  const scattered_bundle kept(world, mixed_shapes(), 1, 7);
  std::array<object_ref, 1> ref{store.put(kept.value)};
  co_await world.broadcast(std::as_writable_bytes(std::span(ref)), 0);
  const bundle got = co_await store.get(ref[0]);
  EXPECT(is_dense_copy(world, got, 7));
  co_await world.barrier();
}

HOST_SCENARIO(an_operation_keeps_the_tensor_of_a_view_alive) {
  const auto temporary = [](std::weak_ptr<void>& alive, std::size_t dimension) {
    const auto numbers = std::make_shared<std::array<int, 4>>(std::array{1, 2, 3, 4});
    alive = numbers;
    return slice(tensor({numbers->data(), dtype::int32, shape(2, 2)}, numbers), dimension, 1, 2);
  };
  std::array<std::weak_ptr<void>, 2> alive;
  std::array<int, 2> got{};
  const pending<> receiving = world.recv(temporary(alive[0], 1), previous_rank(world), eager);
  batch transfers;
  transfers.send(temporary(alive[1], 0), next_rank(world)).recv(got, previous_rank(world));
  EXPECT(!alive[0].expired() && !alive[1].expired());
  co_await send_recv(world, transfers);
  EXPECT(got[0] == 3 && got[1] == 4);
  co_await world.send(got, next_rank(world));
  co_await receiving.wait();
  EXPECT(alive[0].expired());
}

HOST_SCENARIO(a_bundle_borrows_memory_that_is_read_only) {
  const std::vector<float> numbers{1, 2, 3, 4};
  const tensor matrix(dtype::int8, shape(2, 3));
  bundle value;
  value.add("plain", slice(matrix, 0, 0, 1)).add("numbers", numbers);
  const error taken = thrown_by([&] { value.add("plain", transposed(matrix, 0, 1)); });
  EXPECT_ERROR(taken, errc::invalid_argument, "already");
  EXPECT(value.size() == 2 && value.at("plain").data() == matrix.data() &&
         value.view(1).data() == numbers.data());
  const error as_tensor = thrown_by([&] { value.at("numbers"); });
  EXPECT_ERROR(as_tensor, errc::invalid_argument, "at: \"numbers\" is read-only");
  const error as_tensors =
      thrown_by([&] { bundle().add("x", transposed(matrix, 0, 1)).tensors(); });
  EXPECT_ERROR(as_tensors, errc::invalid_argument, "tensors: \"x\" is strided");
  const error as_target = thrown_by([&] { intake::into(value); });
  EXPECT_ERROR(as_target, errc::invalid_argument, "the target \"numbers\" is read-only");
  const auto into = [](const strided_view& a, const strided_view& b) {
    return thrown_by([&] { intake::into(bundle().add("a", a).add("b", b)); });
  };
  EXPECT(!into(slice(matrix, 1, 0, 1), slice(matrix, 1, 1, 3)) &&
         !into(slice(matrix, 1, 0, 2), slice(matrix, 1, 0, 2)));
  const error shared = into(slice(matrix, 1, 0, 2), slice(matrix, 1, 1, 3));
  EXPECT_ERROR(shared, errc::invalid_argument, "\"a\" and \"b\" overlap");
  const error repeated = into({}, blocks(matrix, {1, 1}));
  EXPECT_ERROR(repeated, errc::invalid_argument, "\"b\" has elements that share memory");

  const pending<> sending = send_bundle(world, value, next_rank(world), eager);
  const bundle got = co_await recv_bundle(world, previous_rank(world));
  co_await sending.wait();
  EXPECT(std::ranges::equal(got.at("numbers").as<float>(), numbers));
}

SCENARIO(allocating_collectives_take_views) {
  const auto size = static_cast<std::size_t>(world.size());
  std::vector<bytes> inputs(size);
  bytes joined;
  for (std::size_t r = 0; r < size; ++r) {
    inputs[r] = random_bytes(48, r);
    joined.insert(joined.end(), inputs[r].begin(), inputs[r].end());
  }
  const bytes& own = inputs[static_cast<std::size_t>(world.rank())];
  const scattered a(world, dtype::int32, shape(3, 4), seed_on(world.rank(), 0), own);
  const scattered b(world, dtype::int32, shape(2, 3, 2), seed_on(world.rank(), 1), own);
  const tensor all = co_await all_gather_tensor(world, a.view());
  EXPECT(holds(home_of(world), all, tensor_of(joined, dtype::int32, shape(3 * size, 4))));
  const std::vector<tensor> sums = co_await all_reduce_list(world, {a.view(), b.view()});
  for (const tensor& sum : sums)
    EXPECT(holds(home_of(world), sum,
                 tensor_of(fold(dtype::int32, reduce_op::sum, inputs), dtype::int32, sum.shape())));
  std::vector<std::size_t> all_to_next(size);
  all_to_next[static_cast<std::size_t>(next_rank(world))] = 3;
  const received_rows dealt = co_await all_to_all_rows(world, a.view(), all_to_next);
  EXPECT(holds(home_of(world), dealt.rows,
               tensor_of(inputs[static_cast<std::size_t>(previous_rank(world))], dtype::int32,
                         shape(3, 4))));
  EXPECT(sums.size() == 2 && sums[1].shape() == shape(2, 3, 2));
}

SCENARIO(a_view_that_is_cancelled_spares_its_gaps) {
  for (int round = 0; round < 8; ++round) {
    const communicator lane = world.lane(static_cast<std::uint64_t>(round));
    const std::uint64_t seed = seed_on(world.rank(), static_cast<std::uint64_t>(round));
    const bytes sent = random_bytes(288'000, 1);
    const scattered in = some_view(world, dtype::int64, seed, sent, true);
    const scattered out = some_view(world, dtype::int64, seed + 1, sent, false);
    const early_end end(round + 100 * world.rank(), true, false);
    error e;
    if (round % 2 == 0) {
      std::tie(e) =
          co_await lane.all_reduce(in.view(), out.view(), {.op = reduce_op::max}, end.token());
    } else {
      const pending<> sending = lane.send(in.view(), next_rank(world), eager);
      const pending<> receiving = lane.recv(out.view(), previous_rank(world), eager);
      std::tie(e) = co_await receiving.wait(end.token());
      co_await sending.wait(asio::cancel_after(0s, asio::as_tuple));
    }
    EXPECT_IN(e.message(), !e || e == errc::cancelled || e == errc::closed);
    EXPECT(in.has(sent) && (e ? out.spares_gaps() : out.has(sent)));
    co_await world.barrier();
  }
}

SCENARIO(views_that_overlap_are_refused_before_any_write) {
  const bytes before = random_bytes(96, 1);
  const scattered x(world, dtype::int32, shape(4, 6), 3, before);
  const scattered y(world, dtype::int32, shape(3, 6), 4);
  const strided_view twice = blocks(x.view(), {1, 3, 1});
  const bool is_bad = world.rank() == last_rank(world);
  const error repeated = co_await outcome_of(world.all_reduce(y.view(), is_bad ? twice : y.view()));
  EXPECT_ERROR(repeated, errc::invalid_argument, "elements that share memory");
  const error shifted =
      co_await outcome_of(world.all_reduce(slice(x.view(), 1, 0, 3), slice(x.view(), 1, 2, 5)));
  EXPECT_ERROR(shifted, errc::invalid_argument, "the input overlaps the output");
  const error received = co_await outcome_of(world.recv(twice, 0));
  EXPECT_ERROR(received, errc::invalid_argument, "elements that share memory");
  const error batched =
      co_await outcome_of(send_recv(world, batch()
                                               .send(slice(x.view(), 1, 0, 2), world.rank())
                                               .recv(slice(x.view(), 1, 1, 3), world.rank())));
  EXPECT_ERROR(batched, errc::invalid_argument, "entries 1 and 2 of the batch overlap");
  EXPECT(x.has(before));

  // An input may repeat its elements, and views that only interleave are apart.
  co_await world.all_reduce(twice, y.view(), {.op = reduce_op::max});
  bytes rows;
  for (const long row : std::array{1, 3, 1})
    rows.insert(rows.end(), before.begin() + 24 * row, before.begin() + 24 * (row + 1));
  EXPECT(y.has(rows));
  co_await world.all_reduce(slice(x.view(), 1, 0, 3), slice(x.view(), 1, 3, 6),
                            {.op = reduce_op::min});
  bytes after = before;
  for (std::size_t row = 0; row < 4; ++row)
    std::memcpy(&after[24 * row + 12], &before[24 * row], 12);
  EXPECT(x.has(after));
}

GPU_SCENARIO(a_view_that_takes_too_many_copies_is_refused) {
  const tensor x(dtype::uint8, shape(40'000, 3, 2), gpu_of(world));
  const strided_view fine = transposed(x, 1, 2);
  const error reduced = co_await outcome_of(world.all_reduce(fine, fine));
  EXPECT_ERROR(reduced, errc::unsupported, "80000 of CUDA's 2-D copies");
  const error sent =
      co_await outcome_of(send_bundle(world, bundle().add("x", fine), next_rank(world)));
  EXPECT_ERROR(sent, errc::unsupported, "a view of shape [40000, 2, 3]");
  co_await expect_gpus_usable(world);
}

}  // namespace
}  // namespace convene::test
