// Channels. Rank 0 writes.

#include <numeric>

#include <convene/channel.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

/// The ranks from `first` on, or else the only one.
std::vector<int> readers_from(int first, const communicator& world) {
  std::vector<int> ranks(static_cast<std::size_t>(std::max(world.size() - first, 1)));
  std::iota(ranks.begin(), ranks.end(), std::min(first, last_rank(world)));
  return ranks;
}

step expect_next(communicator world, channel ch, sort kind, int seed, options opts = {}) {
  const bundle got = co_await ch.read(opts);
  EXPECT_IN(got.metadata(), is_sample(world, got, kind, seed) && got.sender() == 0);
}

step expect_ended(channel ch) {
  const error e = co_await error_of(ch.read());
  EXPECT_ERROR(e, errc::closed, "read");
}

/// Every rank reads, and leaves as soon as it is done.
step stream_to_all(communicator world, channel_options settings, std::vector<sort> kinds) {
  const channel_options ignored{.capacity = 7, .static_shape = !settings.static_shape};
  const channel ch(world, 0, 0, readers_from(0, world), world.rank() == 0 ? settings : ignored);
  std::vector<bundle> values;
  std::vector<bundle> rooms;
  std::vector<pending<>> writing;
  std::vector<pending<bundle>> reading;
  for (int i = 0; const sort kind : kinds) {
    values.push_back(sample(world, kind, i));
    rooms.push_back(zeros_like(home_of(world), values.back()));
    if (world.rank() == 0) writing.push_back(ch.write(values.back(), eager));
    reading.push_back(ch.read(intake_for(world.rank() + i++, rooms.back()), eager));
  }
  const std::vector<bundle> all = co_await wait_all(reading);
  co_await wait_all(writing);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const int number = static_cast<int>(i);
    EXPECT_IN(std::to_string(i), is_sample(world, all[i], kinds[i], number));
    if ((world.rank() + number) % 3 != 0) EXPECT(shares(all[i], rooms[i]));
    if (world.rank() == 0 && number % 3 == 0) EXPECT(shares(all[i], values[i]));
  }
}

step change_a_static_shape(communicator world) {
  const channel ch(world, 1, 0, readers_from(0, world), {.static_shape = true});
  const auto one = [&](const char* name, dtype type, const shape& extents) {
    return bundle().add(name, tensor(type, extents, home_of(world)));
  };
  std::vector odd{one("t0", dtype::int32, shape(3, 2)), one("t0", dtype::uint32, shape(2, 3)),
                  one("t1", dtype::int32, shape(2, 3)), sample(world, sort::medium, 0), bundle()};
  if (staging_on_gpu) odd.push_back(sample(sort::tiny, 0));
  for (int i = 0; const bundle& value : odd) {
    pending<> writing;
    if (world.rank() == 0) writing = ch.write(sample(world, sort::tiny, 99 * i), eager);
    co_await expect_next(world, ch, sort::tiny, 99 * i++);
    if (world.rank() > 0) continue;
    co_await writing.wait();
    const error e = co_await outcome_of(ch.write(value));
    EXPECT_ERROR(e, errc::mismatch, "write");
  }
}

step reject_a_value(communicator world, sort kind) {
  const channel ch(world, 2, 0, readers_from(1, world));
  const bool is_left = world.size() == 1 || (kind == sort::tiny && !staging_on_gpu);
  std::vector<pending<>> writing;
  for (int i = 0; i < 2 && world.rank() == 0; ++i)
    writing.push_back(ch.write(sample(world, kind, i), eager));
  if (world.rank() == last_rank(world)) {
    const error e = co_await error_of(ch.read(intake::allocated().only("absent")));
    EXPECT_ERROR(e, errc::mismatch, "absent");
    if (is_left) co_await expect_next(world, ch, kind, 0);
  } else if (world.rank() > 0) {
    co_await expect_next(world, ch, kind, 0);
  }
  if (world.rank() > 0 || world.size() == 1) co_await expect_next(world, ch, kind, 1);
  if (world.rank() > 0) co_return;
  const error e = co_await outcome_of(writing[0].wait());
  EXPECT_IN(e.message(), is_left ? !e : e == errc::mismatch);
  co_await writing[1].wait();
}

SCENARIO(every_reader_reads_every_value_once) {
  const std::vector varied(cheap_sorts.begin(), cheap_sorts.end());
  co_await stream_to_all(world, {.capacity = 1}, varied);
  co_await stream_to_all(world, {}, varied);
  // Entries that repeat are left out, but not across a large value.
  const std::vector repeating{sort::tiny,    sort::tiny,    sort::medium, sort::tiny,
                              sort::nothing, sort::nothing, sort::tiny};
  co_await stream_to_all(world, {}, repeating);
  co_await stream_to_all(world, {.capacity = 3, .static_shape = true}, std::vector(10, sort::tiny));
  co_await stream_to_all(world, {.static_shape = true}, std::vector(3, sort::medium));
  co_await change_a_static_shape(world);
  co_await reject_a_value(world, sort::tiny);
  co_await reject_a_value(world, sort::medium);
}

step fill_a_channel(communicator world) {
  const bool writes = world.rank() == 0;
  const bool slowest = world.rank() == last_rank(world);
  const channel ch(world, 0, 0, readers_from(1, world), {.capacity = 2});
  if (slowest) {
    const error e = co_await error_of(ch.read({.timeout = 0s}));
    EXPECT_ERROR(e, errc::timed_out, "read");
  }
  co_await world.barrier();
  pending<> third;
  if (writes) {
    // Its write waits for the readers, even though there is room.
    if (!slowest) {
      const error e = co_await outcome_of(ch.write(sample(sort::medium, 9), {.timeout = 1ms}));
      EXPECT_ERROR(e, errc::timed_out, "write");
    }
    for (int i = 0; i < 2; ++i) {
      const bundle value = sample(sort::tiny, i);
      co_await ch.write(value);
      if (!slowest) std::ranges::fill(value.at(0).as<int>(), 0);
    }
    const error e = co_await outcome_of(ch.write(sample(sort::tiny, 9), {.timeout = 1ms}));
    EXPECT_ERROR(e, errc::timed_out, "write");
    third = ch.write(sample(sort::tiny, 2), eager);
    if (!slowest) co_await world.send({}, last_rank(world));
  } else if (slowest) {
    co_await world.recv({}, 0);
  }
  co_await world.barrier();
  for (int i = 0; i < 2 && !writes && !slowest; ++i) co_await expect_next(world, ch, sort::tiny, i);
  co_await report_to(world, 0);
  EXPECT(!third.ready());
  co_await world.barrier();
  if (slowest) co_await expect_next(world, ch, sort::tiny, 0, {.timeout = 0s});
  if (writes) co_await third.wait();
  co_await world.barrier();
  if (slowest) co_await expect_next(world, ch, sort::tiny, 1);
  if (slowest || !writes) co_await expect_next(world, ch, sort::tiny, 2);
}

/// The writer has made, used and dropped them all before a reader makes the first.
step open_channels_late(communicator world) {
  const std::array<std::uint64_t, 3> ids{~std::uint64_t{0}, 1, 1};
  std::vector<channel> ends;
  if (world.rank() > 0) co_await world.barrier();
  for (int i = 0; const std::uint64_t id : ids) {
    const channel ch(world, id, 0, readers_from(1, world));
    if (world.rank() == 0) co_await ch.write(sample(sort::tiny, i++));
    if (world.rank() > 0) ends.push_back(ch);
  }
  if (world.rank() == 0) co_await world.barrier();
  for (; !ends.empty(); ends.pop_back()) {
    co_await expect_next(world, ends.back(), sort::tiny, static_cast<int>(ends.size()) - 1);
    co_await expect_ended(ends.back());
  }
}

step misuse_a_channel(communicator world) {
  const int last = last_rank(world);
  const std::vector readers = world.rank() == 0 ? std::vector{0, last} : std::vector{last};
  const channel ch(world, 2, 0, readers);
  if (world.rank() == 0) co_await ch.write(bundle());
  if (world.rank() > 0) {
    const error writing = co_await outcome_of(ch.write(bundle()));
    EXPECT_ERROR(writing, errc::invalid_argument, "write");
  }
  co_await world.barrier();
  if (world.rank() == 0) co_return;
  const error e = co_await error_of(ch.read());
  EXPECT_ERROR(e, world.rank() == last ? errc::mismatch : errc::invalid_argument, "read");
}

/// Only on the host is a small value written before it is read.
HOST_SCENARIO(a_writer_runs_ahead_by_the_capacity) {
  co_await fill_a_channel(world);
  if (world.size() == 1) co_return;
  co_await open_channels_late(world);
  co_await misuse_a_channel(world);
}

/// All wait, in a read or a write, until one rank closes.
step close_while_waiting(communicator world, int closer, bool reading) {
  const channel ch(world, 0, 0, readers_from(1, world), {.capacity = 1});
  const bool reads = world.rank() > 0 || world.size() == 1;
  std::vector<pending<>> writing;
  pending<bundle> next;
  for (int i = 0; i < 2 && !reading && world.rank() == 0; ++i)
    writing.push_back(ch.write(sample(world, sort::medium, i), eager));
  if (reading && reads) next = ch.read(eager);
  co_await world.barrier();
  if (world.rank() == closer) ch.close();
  if (world.rank() == closer) ch.close();
  if (next && (closer == 0 || closer == world.rank())) {
    const error e = co_await error_of(next.wait());
    EXPECT_ERROR(e, errc::closed, "read");
  }
  // With no other rank to wait for, the first has ended.
  for (std::size_t i = world.size() == 1 ? 1 : 0; i < writing.size(); ++i) {
    const error e = co_await outcome_of(writing[i].wait());
    EXPECT_ERROR(e, errc::closed, "write");
  }
  if (world.rank() == 0 && (closer == 0 || !reading)) {
    const error e = co_await outcome_of(ch.write(bundle()));
    EXPECT_ERROR(e, errc::closed, "write");
  }
  co_await world.barrier();
  if (world.size() == 1 && !reading) co_await expect_next(world, ch, sort::medium, 0);
  if (reads && (closer == 0 || !reading)) co_await expect_ended(ch);
}

sort sort_of_round(int round) { return round % 3 == 0 ? sort::tiny : sort::medium; }

/// The last value has a letter for each of the others, to say whether its write succeeded.
step write_and_end_early(communicator world, channel ch, bool ends_early, bool by_timeout) {
  std::string outcomes;
  for (int round = 0; round < 12; ++round) {
    const early_end own(round, ends_early, by_timeout);
    const bundle value = sample(world, sort_of_round(round), round);
    const auto [e] = co_await ch.write(value, own.opts, own.token());
    if (e) EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "write");
    outcomes += e ? 'n' : 'y';
  }
  co_await ch.write(bundle().set_metadata(outcomes));
}

step read_and_end_early(communicator world, channel ch, bool ends_early, bool by_timeout) {
  std::vector<int> rounds;
  for (int attempt = 0;; ++attempt) {
    // Every other one waits, so that it gets on.
    const bool early = attempt < 12 && attempt % 2 == 0;
    const early_end own(attempt + 100, ends_early && early, by_timeout);
    const auto [e, got] = co_await ch.read(own.opts, own.token());
    if (e) {
      EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "read");
    } else if (!got.empty()) {
      const int round = std::stoi(std::string(got.metadata()));
      EXPECT(is_sample(world, got, sort_of_round(round), round));
      EXPECT(rounds.empty() || rounds.back() < round);
      rounds.push_back(round);
    } else {
      for (int round = 0; const char outcome : got.metadata())
        EXPECT_IN(got.metadata(), std::ranges::count(rounds, round++) == 1 || outcome == 'n');
      co_return;
    }
  }
}

SCENARIO(either_end_may_close_a_channel_or_cancel_a_value) {
  for (const int closer : std::array{0, last_rank(world)})
    for (const bool reading : std::array{false, true})
      co_await close_while_waiting(world, closer, reading);
  for (int variant = 0; variant < (may_time_out(world) ? 4 : 2); ++variant) {
    // The last two ranks read.
    const int first = std::max(world.size() - 2, 0);
    const channel ch(world, 1, 0, readers_from(first, world), {.capacity = 2});
    const bool reader_ends_early = variant % 2 == 1 && world.rank() == last_rank(world);
    std::vector<step> parts;
    if (world.rank() == 0)
      parts.push_back(write_and_end_early(world, ch, variant % 2 == 0, variant >= 2));
    if (world.rank() >= first)
      parts.push_back(read_and_end_early(world, ch, reader_ends_early, variant >= 2));
    co_await together(std::move(parts));
  }
  co_await expect_usable(world);
}

}  // namespace
}  // namespace convene::test
