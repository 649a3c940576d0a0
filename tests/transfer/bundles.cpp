// Sending, offering and broadcasting bundles. Most of these pass them round a ring.

#include <asio/bind_cancellation_slot.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

struct ring_outcome {
  error sent;
  error received;
  bundle value;
};

asio::awaitable<ring_outcome> pass_on(communicator world, bundle value, intake terms,
                                      options receiving = {}) {
  const pending<> sending = send_bundle(world, value, next_rank(world), eager);
  ring_outcome made;
  std::tie(made.received, made.value) =
      co_await recv_bundle(world, previous_rank(world), terms, receiving, asio::as_tuple);
  made.sent = co_await outcome_of(sending.wait());
  co_return made;
}

step expect_passed_on(communicator world, sort kind, int turn = 0) {
  const bundle value = sample(world, kind, world.rank());
  const bundle room = zeros_like(home_of(world), value);
  const ring_outcome c = co_await pass_on(world, value, intake_for(turn, room));
  const std::string context =
      fmt::format("for sort {} and intake {}: {} {}", static_cast<int>(kind), turn,
                  c.sent.message(), c.received.message());
  EXPECT_IN(context, !c.sent && !c.received && c.value.sender() == previous_rank(world));
  EXPECT_IN(context, is_sample(world, c.value, kind, previous_rank(world)));
  EXPECT_IN(context, c.value.manifest().on_gpu() == (staging_on_gpu && !value.empty()));
  EXPECT_IN(context,
            turn == 0 ? is_sample(world, value, kind, world.rank()) : shares(c.value, room));
}

step take_subsets(communicator world) {
  const device home = home_of(world);
  const bundle theirs = sample(sort::medium, previous_rank(world));
  bundle wanted;
  wanted.add("t0", theirs.at("t0")).add("t4", theirs.at("t4"));
  wanted.set_metadata(std::string(theirs.metadata()));
  const bundle value = sample(world, sort::medium, world.rank());
  const bundle room = zeros_like(home, theirs);
  std::string asked;
  const intake recording = intake::allocated_by([&](const manifest::entry& e) {
    asked += e.name;
    return tensor(e.dtype, e.shape, home);
  });
  for (const intake& terms : std::array{intake::allocated(), recording, intake::into(room),
                                        intake::into(zeros_like(home, wanted))}) {
    std::size_t moved = 0;
    const auto record = [&](std::size_t done, std::size_t /*total*/) { moved = done; };
    const intake part = terms.only("t4", "t0").max_bytes(wanted.size_bytes());
    const ring_outcome c = co_await pass_on(world, value, part, {.progress = record});
    EXPECT_IN(c.sent.message(), !c.sent && holds(home, c.value, wanted));
    EXPECT(moved == wanted.size_bytes());
  }
  EXPECT_IN(asked, asked == "t0t4");
  EXPECT(holds(home, room.at("t1"), tensor(dtype::uint8, theirs.at("t1").shape())));
  const ring_outcome none = co_await pass_on(world, value, recording.only());
  EXPECT(!none.sent && none.value.empty() && none.value.metadata() == theirs.metadata());
}

struct rejecting_intake {
  intake terms;
  std::optional<errc> code;
  const char* text;
};

/// None of them takes a medium bundle, for which `room` has targets.
std::vector<rejecting_intake> rejecting_intakes(device home, const bundle& room) {
  const auto with_t0_as = [&](const char* name, dtype type, const shape& extents) {
    bundle targets;
    for (std::size_t i = 0; i + 1 < room.size(); ++i) targets.add(room.name(i), room.at(i));
    return intake::into(targets.add(name, tensor(type, extents, home)));
  };
  const auto returning = [](const tensor& made) {
    return intake::allocated_by([made](const manifest::entry&) { return made; }).only("t0");
  };
  const intake throwing = intake::allocated_by(
      [](const manifest::entry&) -> tensor { throw std::runtime_error("no room"); });
  return {
      {with_t0_as("t0", dtype::int32, shape(3, 2)), errc::mismatch, "t0"},
      {with_t0_as("t0", dtype::float32, shape(2, 3)), errc::mismatch, "t0"},
      {with_t0_as("t9", dtype::int32, shape(2, 3)), errc::mismatch, ""},
      {with_t0_as("t9", dtype::int32, shape(2, 3)).only("t1", "t0"), errc::mismatch, "t0"},
      {intake::into(bundle(room).add("more", tensor(dtype::int8, shape(1), home))), errc::mismatch,
       "more"},
      {intake::into(bundle()), errc::mismatch, ""},
      {intake::into(room).only("t1", "absent"), errc::mismatch, "absent"},
      {intake::into(room).max_bytes(room.size_bytes() - 1), errc::limit_exceeded, ""},
      {throwing.max_bytes(room.size_bytes() - 1), errc::limit_exceeded, ""},
      {throwing.max_manifest_bytes(20), errc::limit_exceeded, ""},
      {throwing, std::nullopt, "no room"},
      {returning(tensor(dtype::int32, shape(5), home)), std::nullopt, "t0"},
      {returning(tensor()), std::nullopt, "t0"},
  };
}

step reject_bundles(communicator world) {
  const bundle value = sample(world, sort::medium, 0);
  const bundle room = zeros_like(home_of(world), value);
  for (const auto& [terms, code, text] : rejecting_intakes(home_of(world), room)) {
    const ring_outcome c = co_await pass_on(world, value, terms);
    EXPECT_IN(text, c.received && c.value.empty() && c.value.metadata().empty());
    const auto both = code.value_or(static_cast<errc>(c.received.code().value()));
    EXPECT_ERROR(c.received, both, text);
    EXPECT_ERROR(c.sent, both, text);
  }
  EXPECT(holds(home_of(world), room, zeros_like(device::host(), value)));

  const intake capped = intake::allocated().max_manifest_bytes(100000);
  const ring_outcome wordy = co_await pass_on(world, sample(world, sort::wordy, 0), capped);
  EXPECT(wordy.sent == errc::limit_exceeded && wordy.received == errc::limit_exceeded);
  const pending<> offering =
      send_bundle(world, sample(world, sort::wordy, 0), next_rank(world), eager);
  const auto [recv_error, none] =
      co_await recv_offer(world, previous_rank(world), capped, asio::as_tuple);
  const error send_error = co_await outcome_of(offering.wait());
  EXPECT(recv_error == errc::limit_exceeded && send_error == errc::limit_exceeded && !none);
  // It is rejected before anyone looks for its elements.
  const tensor_view vast(value.at(1).data(), dtype::uint8, shape(intake::default_max_bytes + 1));
  if (!staging_on_gpu) {
    const bundle claimed = bundle().add("vast", tensor(vast, nullptr));
    const ring_outcome c = co_await pass_on(world, claimed, intake::allocated());
    EXPECT(c.sent == errc::limit_exceeded && c.received == errc::limit_exceeded);
  }
  for (const int peer : std::array{-1, world.size()}) {
    const error sent = co_await outcome_of(send_bundle(world, value, peer));
    const error received = co_await error_of(recv_bundle(world, peer));
    EXPECT(sent == errc::invalid_argument && received == errc::invalid_argument);
  }
  const error anywhere = co_await outcome_of(send_bundle(world, value, any_rank));
  EXPECT_ERROR(anywhere, errc::invalid_argument, "send_bundle");
  co_await expect_passed_on(world, sort::medium);
}

step answer_offers(communicator world) {
  enum answer { accepted, declined, dropped, cancelled };
  const bundle value = sample(world, sort::medium, world.rank());
  const bundle theirs = sample(sort::medium, previous_rank(world));
  for (const answer how : std::array{declined, dropped, cancelled, accepted}) {
    const pending<> sending = send_bundle(world, value, next_rank(world), eager);
    offer first = co_await recv_offer(world, previous_rank(world));
    offer copy = first;
    first = {};
    EXPECT(copy.sender() == previous_rank(world));
    EXPECT(std::ranges::equal(copy.manifest(), theirs.manifest()));
    EXPECT(copy.manifest().metadata() == theirs.metadata());
    EXPECT(copy.manifest().on_gpu() == staging_on_gpu && !sending.ready());
    co_await world.barrier();

    if (how == declined) copy.decline("too old");
    if (how == dropped) copy = {};
    if (how == accepted) {
      const bundle room = zeros_like(home_of(world), theirs);
      const pending<bundle> accepting = copy.accept(intake::into(room), eager);
      copy.decline("too late");
      const bundle got = co_await accepting.wait();
      EXPECT(holds(home_of(world), got, theirs) && shares(got, room));
      co_await sending.wait();
    } else {
      const auto delay = how == cancelled ? 0h : 1h;
      const auto [e] = co_await sending.wait(asio::cancel_after(delay, asio::as_tuple));
      EXPECT_ERROR(e, errc::cancelled, how == declined ? "too old" : "send_bundle");
    }
    co_await world.barrier();
    if (how == dropped) continue;
    const error again = co_await error_of(copy.accept());
    EXPECT_ERROR(again, how == cancelled ? errc::cancelled : errc::invalid_argument, "");
  }
}

SCENARIO(a_rejected_or_declined_bundle_fails_on_both_sides) {
  co_await reject_bundles(world);
  co_await answer_offers(world);
}

/// Rank 0 returns only once the others have left.
step receive_from_any_rank(communicator world) {
  std::vector<pending<>> sending;
  for (int i = 0; i < 3; ++i) {
    const bundle value = sample(world, sort::medium, 3 * world.rank() + i);
    sending.push_back(send_bundle(world, value, 0, {.tag = 5}, eager));
  }
  std::map<int, int> counts;
  if (world.rank() == 0) {
    const offer first = co_await recv_offer(world, any_rank, {.tag = 5});
    std::vector<pending<bundle>> receiving;
    receiving.push_back(first.accept(eager));
    while (std::ssize(receiving) < std::ptrdiff_t{3} * world.size())
      receiving.push_back(recv_bundle(world, any_rank, {.tag = 5}, eager));
    const std::vector<bundle> all = co_await wait_all(receiving);
    EXPECT(all[0].sender() == first.sender());
    for (const bundle& got : all)
      EXPECT(is_sample(world, got, sort::medium, 3 * got.sender() + counts[got.sender()]++));
  }
  co_await wait_all(sending);
  if (world.rank() > 0 || world.size() == 1) co_return;
  const error e = co_await error_of(recv_bundle(world, any_rank));
  EXPECT_ERROR(e, errc::closed, "recv_bundle");
  // What this rank has begun to send itself is still to be had.
  const pending<> last = send_bundle(world, sample(world, sort::medium, 7), 0, eager);
  const bundle own = co_await recv_bundle(world, any_rank);
  EXPECT(is_sample(world, own, sort::medium, 7));
  co_await last.wait();
}

/// Their manifests lie on both sides of the size at which one travels separately.
step cross_many_bundles(communicator world) {
  const auto numbered = [](int i, int sender) {
    const int seed = 100 * sender + i;
    bundle made = sample(i % 20 == 3 ? sort::medium : sort::tiny, seed);
    return made.set_metadata(fmt::format("{:{}}", seed, 960 + i));
  };
  const std::array peers{next_rank(world), previous_rank(world)};
  std::vector<pending<>> sending;
  std::vector<pending<bundle>> receiving;
  for (int i = 0; i < 66; ++i) {
    const bundle value = placed(home_of(world), numbered(i, world.rank()));
    sending.push_back(send_bundle(world, value, peers[i % 2 == 0 ? 0 : 1], eager));
    receiving.push_back(recv_bundle(world, peers[i % 2 == 0 ? 1 : 0], eager));
  }
  const std::vector<bundle> all = co_await wait_all(receiving);
  co_await wait_all(sending);
  for (int i = 0; const bundle& got : all) {
    EXPECT_IN(got.metadata(), holds(home_of(world), got, numbered(i, peers[i % 2 == 0 ? 1 : 0])));
    ++i;
  }
}

/// All are sent before any is received, and they are received in the reverse order.
step share_tags_and_lanes(communicator world) {
  const std::array groups{world, world.lane(0), world.lane(~std::uint64_t{0})};
  const std::array<std::uint32_t, 3> tags{0, 1U << 31U, ~0U};
  const std::array plain{0, 1, 2, 3, 4, 5, 6, 7, 8};
  std::vector<pending<>> sending;
  for (std::size_t i = 0; i < plain.size(); ++i) {
    const options opts{.tag = tags[i % 3]};
    const bundle value = sample(world, sort::tiny, plain[i]);
    sending.push_back(groups[i / 3].send(std::span(&plain[i], 1), next_rank(world), opts, eager));
    sending.push_back(send_bundle(groups[i / 3], value, next_rank(world), opts, eager));
  }
  for (std::size_t i = plain.size(); i-- > 0;) {
    const options opts{.tag = tags[i % 3]};
    const bundle got = co_await recv_bundle(groups[i / 3], previous_rank(world), opts);
    std::array number{-1};
    co_await groups[i / 3].recv(number, previous_rank(world), opts);
    EXPECT(is_sample(world, got, sort::tiny, plain[i]) && number[0] == plain[i]);
  }
  co_await wait_all(sending);
}

SCENARIO(bundles_arrive_in_order_per_peer_and_tag) {
  for (const sort kind : cheap_sorts)
    for (int turn = 0; turn < 3; ++turn) co_await expect_passed_on(world, kind, turn);
  co_await take_subsets(world);
  co_await cross_many_bundles(world);
  co_await share_tags_and_lanes(world);
  co_await receive_from_any_rank(world);
}

step end_early_before_matching(communicator world) {
  const error early = co_await error_of(recv_bundle(world, previous_rank(world), {.timeout = 1ms}));
  EXPECT_ERROR(early, errc::timed_out, "recv_bundle");
  co_await world.barrier();
  std::vector<pending<>> sending;
  for (int i = 0; i < 4; ++i) {
    const options opts{.timeout = i == 1 ? 1ms : forever};
    sending.push_back(
        send_bundle(world, sample(world, sort::wordy, i), next_rank(world), opts, eager));
  }
  sending[2] = {};
  const error late = co_await outcome_of(sending[1].wait());
  EXPECT_ERROR(late, errc::timed_out, "send_bundle");
  EXPECT(!sending[0].ready());
  co_await world.barrier();
  for (int i = 0; i < 4; ++i) {
    const auto [e, got] = co_await recv_bundle(world, previous_rank(world), asio::as_tuple);
    const std::string rank = fmt::format("rank {}", previous_rank(world));
    if (i == 1 || i == 2) EXPECT_ERROR(e, i == 1 ? errc::timed_out : errc::cancelled, rank);
    if (i == 0 || i == 3) EXPECT_IN(e.message(), is_sample(world, got, sort::wordy, i));
  }
  co_await sending[0].wait();
  co_await sending[3].wait();
}

/// Each round is a bundle that one side ends early, and then one that says how that send ended.
step send_and_end_early(communicator world, bundle value, int round, bool by_timeout) {
  const early_end own(round, round % 2 == 0, by_timeout);
  const auto [e] = co_await send_bundle(world, value, last_rank(world), own.opts, own.token());
  if (e) EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "send_bundle");
  bundle report = sample(world, sort::tiny, round);
  co_await send_bundle(world, report.set_metadata(e ? "failed" : "sent"), last_rank(world));
}

step receive_and_end_early(communicator world, bundle expected, int round, bool by_timeout) {
  const bool ends_early = round % 2 == 1;
  const early_end own(round, ends_early, by_timeout);
  const auto [e, first] = co_await recv_bundle(world, 0, own.opts, own.token());
  if (e) EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "recv_bundle");
  EXPECT(e ? first.empty() : holds(home_of(world), first, expected));
  bundle report = co_await recv_bundle(world, 0);
  const bool was_left = report.metadata() == expected.metadata();
  if (was_left) {
    EXPECT(e && ends_early && holds(home_of(world), report, expected));
    report = co_await recv_bundle(world, 0);
  }
  EXPECT(holds(home_of(world), report.at(0), sample(sort::tiny, round).at(0)));
  const bool arrived = !e || was_left;
  EXPECT_IN(e.message(), report.metadata() == "sent" ? arrived : !arrived || !ends_early);
}

step end_early_at_random(communicator world) {
  const bundle expected = sample(sort::packed, 0);
  const bundle value = placed(home_of(world), expected);
  for (int round = 0; round < 40; ++round) {
    const bool by_timeout = round % 4 >= 2 && may_time_out(world);
    std::vector<step> parts;
    if (world.rank() == 0) parts.push_back(send_and_end_early(world, value, round, by_timeout));
    if (world.rank() == last_rank(world))
      parts.push_back(receive_and_end_early(world, expected, round, by_timeout));
    co_await together(std::move(parts));
  }
}

/// A progress hook that may end its transfer at the first report.
struct watcher {
  enum action { watch, cancel, raise };

  void operator()(std::size_t done, std::size_t total) {
    reports.emplace_back(done, total);
    if (what == cancel) signal.emit(asio::cancellation_type::terminal);
    if (what == raise) throw std::runtime_error("enough");
  }

  action what = watch;
  std::vector<std::pair<std::size_t, std::size_t>> reports{};
  asio::cancellation_signal signal{};
};

/// The sender's part if there is no intake.
step watch_a_transfer(communicator world, bundle value, std::optional<intake> terms,
                      watcher::action what, bool receiver_acts) {
  watcher hook{.what = receiver_acts == terms.has_value() ? what : watcher::watch};
  const options opts{.progress = hook};
  const auto token =
      asio::bind_cancellation_slot(hook.signal.slot(), asio::as_tuple(asio::deferred));
  error e;
  bundle got;
  if (terms) std::tie(e, got) = co_await recv_bundle(world, 0, *terms, opts, token);
  if (!terms) std::tie(e) = co_await send_bundle(world, value, last_rank(world), opts, token);
  // A sender cannot cancel what is on its way.
  if (what == watcher::watch || (!e && terms && !receiver_acts)) {
    EXPECT_IN(e.message(), !e && (!terms || holds(home_of(world), got, value)));
    EXPECT(hook.reports.size() > 1 && std::ranges::is_sorted(hook.reports));
    EXPECT(hook.reports.back().first == value.size_bytes());
  } else if (what == watcher::cancel) {
    EXPECT_ERROR(e, errc::cancelled, fmt::format("rank {}", receiver_acts ? last_rank(world) : 0));
  } else {
    EXPECT_IN(e.message(), e.message().find("enough") != std::string_view::npos);
  }
  for (const auto& report : hook.reports) EXPECT(report.second == value.size_bytes());
}

step watch_long_transfers(communicator world) {
  const bool sends = world.rank() == 0;
  const bool receives = world.rank() == last_rank(world);
  const bundle expected = sample(sends || receives ? sort::huge : sort::nothing, 0);
  const bundle value = sends ? placed(home_of(world), expected) : bundle();
  const intake terms = intake::into(zeros_like(home_of(world), expected));
  for (const auto what : std::array{watcher::cancel, watcher::raise, watcher::watch}) {
    for (int side = 0; side < (what == watcher::watch ? 1 : 2); ++side) {
      std::vector<step> parts;
      if (sends) parts.push_back(watch_a_transfer(world, value, std::nullopt, what, side == 0));
      if (receives) parts.push_back(watch_a_transfer(world, expected, terms, what, side == 0));
      co_await together(std::move(parts));
    }
  }
}

SCENARIO(ending_a_bundle_early_spares_the_next) {
  co_await end_early_before_matching(world);
  co_await end_early_at_random(world);
  co_await watch_long_transfers(world);
  co_await expect_usable(world);
}

step broadcast_among_collectives(communicator world) {
  std::array<std::array<int, 1>, cheap_sorts.size()> sums{};
  std::vector<bundle> own;
  std::vector<pending<>> reducing;
  std::vector<pending<bundle>> broadcasting;
  for (int i = 0; const sort kind : cheap_sorts) {
    const int root = i++ % world.size();
    const bundle value = sample(world, kind, world.rank());
    own.push_back(world.rank() == root ? value : zeros_like(home_of(world), value));
    // Only the root's value and the others' terms count.
    const intake terms =
        world.rank() == root ? intake::into(bundle()) : intake_for(world.rank() + i, own.back());
    broadcasting.push_back(broadcast_bundle(world, value, root, terms, eager));
    auto& sum = sums[reducing.size()] = {i};
    reducing.push_back(world.all_reduce(sum, sum, eager));
  }
  co_await wait_all(reducing);
  const std::vector<bundle> all = co_await wait_all(broadcasting);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const int root = static_cast<int>(i) % world.size();
    const int number = static_cast<int>(i) + 1;
    EXPECT(is_sample(world, all[i], cheap_sorts[i], root) && sums[i][0] == number * world.size());
    EXPECT(world.rank() == root || all[i].sender() == root);
    if (world.rank() == root || (world.rank() + number) % 3 != 0) EXPECT(shares(all[i], own[i]));
  }
}

step fail_broadcasts(communicator world) {
  const bundle expected = sample(sort::medium, 0);
  const bundle value = placed(home_of(world), expected);
  const bundle room = zeros_like(home_of(world), value);
  const bool last = world.rank() == last_rank(world);
  for (const auto& [rejecting, code, text] : rejecting_intakes(home_of(world), room)) {
    const intake terms = last ? rejecting : intake::into(room);
    const error e = co_await error_of(broadcast_bundle(world, value, 0, terms));
    EXPECT_IN(text, e && names_only(e, last_rank(world)));
    EXPECT_ERROR(e, code.value_or(static_cast<errc>(e.code().value())), text);
  }
  EXPECT(holds(home_of(world), room, zeros_like(device::host(), value)));
  const int root = last ? world.size() : 0;
  const error bad = co_await error_of(broadcast_bundle(world, value, root));
  EXPECT_ERROR(bad, errc::invalid_argument, "root");

  if (last) co_await world.recv({}, 0);
  const options opts{.timeout = world.rank() == 0 ? 1ms : forever};
  const error late = co_await error_of(broadcast_bundle(world, value, 0, opts));
  if (world.rank() == 0) co_await world.send({}, last_rank(world));
  EXPECT_ERROR(late, errc::timed_out, "rank 0 timed out");

  for (int round = 0; round < 12; ++round) {
    const bool by_timeout = round % 3 == 0 && may_time_out(world);
    const early_end own(round, round % world.size() == world.rank(), by_timeout);
    const auto [e, got] = co_await broadcast_bundle(world, value, 0, own.opts, own.token());
    if (e) EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "broadcast_bundle");
    EXPECT(e ? got.empty() : holds(home_of(world), got, expected));
  }
  // A rank that leaves a tensor out may have to pass it on.
  const intake terms = world.rank() % 2 == 1 ? intake::into(room).only("t4") : intake::allocated();
  const bundle got = co_await broadcast_bundle(world, value, 0, terms);
  EXPECT(world.rank() % 2 == 1 ? holds(home_of(world), room.at("t4"), expected.at("t4"))
                               : holds(home_of(world), got, expected));
}

SCENARIO(a_broadcast_bundle_takes_one_place_in_the_order) {
  co_await broadcast_among_collectives(world);
  if (world.size() > 1) co_await fail_broadcasts(world);
  co_await expect_usable(world);
}

}  // namespace
}  // namespace convene::test
