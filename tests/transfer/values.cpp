// `broadcast_value`.

#include <convene/broadcast_value.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

struct sampling {
  int top_k = 0;
  float temperature = 1;
  std::array<char, 4> name{};

  bool operator==(const sampling&) const = default;
};

template <class T>
constexpr bool is_broadcast =
    requires(const communicator& comm, T value) { broadcast_value(comm, value, 0); };

static_assert(is_broadcast<int> && is_broadcast<sampling> && is_broadcast<std::string> &&
              is_broadcast<std::vector<sampling>> && is_broadcast<std::optional<shape>>);
static_assert(!is_broadcast<const char*> && !is_broadcast<std::string_view> &&
              !is_broadcast<std::span<int>> && !is_broadcast<tensor_view> &&
              !is_broadcast<std::vector<int>::iterator>);
static_assert(!is_broadcast<std::vector<std::string_view>> && !is_broadcast<std::array<int*, 2>> &&
              !is_broadcast<std::optional<std::string_view>>);
static_assert(!is_broadcast<std::vector<bool>> && !is_broadcast<std::vector<std::string>> &&
              !is_broadcast<std::array<char, 65537>>);

std::vector<sampling> samplings(std::size_t length) {
  std::vector<sampling> made(length);
  for (int i = 0; sampling & each : made) each = {++i, 0.5F, {'a', 'b', 'c', 'd'}};
  return made;
}

SCENARIO(every_rank_gets_the_roots_value) {
  const int root = last_rank(world);
  const bool is_root = world.rank() == root;
  const sampling chosen = samplings(1)[0];
  const sampling own = is_root ? chosen : sampling();
  const sampling got = co_await broadcast_value(world, own, root);
  EXPECT(got == chosen);
  co_await broadcast_value(world, std::false_type(), root);  // It has no bytes to deliver.

  // The longest is several slices, and what the other ranks pass is longer or shorter.
  for (const std::size_t length : std::array<std::size_t, 3>{0, 3, 50001}) {
    const std::vector<sampling> all =
        co_await broadcast_value(world, samplings(is_root ? length : 7), root);
    EXPECT(all == samplings(length));
  }

  // Each takes one place in the order, and has no need of what it was made from.
  std::vector<pending<std::string>> texts;
  texts.reserve(static_cast<std::size_t>(world.size()));
  const auto text_of = [](int rank) { return std::string(static_cast<std::size_t>(40 * rank), 0); };
  for (int from = 0; from < world.size(); ++from)
    texts.push_back(broadcast_value(world, text_of(world.rank()), from, eager));
  co_await expect_usable(world);
  for (int from = 0; const pending<std::string>& each : texts) {
    const std::string text = co_await each.wait();
    EXPECT(text == text_of(from++));
  }
}

/// The last rank passes `odd`, and the others `usual` with root 0.
template <class Usual, class Odd>
step expect_value_fault(communicator lane, Usual usual, Odd odd, int odd_root, errc code,
                        const char* text) {
  error e;
  if (lane.rank() == last_rank(lane)) {
    std::tie(e, odd) = co_await broadcast_value(lane, odd, odd_root, asio::as_tuple);
    EXPECT(odd == Odd());
  } else {
    std::tie(e, usual) = co_await broadcast_value(lane, usual, 0, asio::as_tuple);
    EXPECT(usual == Usual());
  }
  EXPECT_ERROR(e, code, text);
  EXPECT_IN(e.message(), std::ranges::count(e.ranks(), last_rank(lane)) == 1);
  const error next = co_await outcome_of(lane.barrier());
  EXPECT_IN(next.message(), code == errc::mismatch ? next == errc::mismatch : !next);
}

SCENARIO(values_are_compared_by_root_kind_and_size) {
  const std::string text = "text";
  const std::vector<char> letters(4, 'x');
  const std::vector<sampling> many = samplings(2);
  const std::array<communicator, 5> lanes{world.lane(0), world.lane(1), world.lane(2),
                                          world.lane(3), world.lane(4)};
  co_await expect_value_fault(lanes[0], text, text, -1, errc::invalid_argument, "the root is -1");
  if (world.size() > 1) {
    constexpr errc differs = errc::mismatch;
    co_await expect_value_fault(lanes[1], text, text, 1, differs, "rank 0 has root 0, but");
    co_await expect_value_fault(lanes[2], text, letters, 0, differs, "has a string, but");
    co_await expect_value_fault(lanes[3], letters, many, 0, differs, "vector of 12-byte elements");
    co_await expect_value_fault(lanes[4], 1, many[0], 0, differs, "has a value of 12 bytes");
  }
  co_await expect_usable(world);
}

/// Stands for an element for which there is no memory.
struct scarce {
  // NOLINTNEXTLINE(modernize-use-equals-default): it throws
  scarce() { throw std::bad_alloc(); }
  explicit scarce(int given) : number(given) {}

  int number = 0;
};

SCENARIO(a_value_that_cannot_be_held_fails_only_its_broadcast) {
  const std::vector<scarce> own(world.rank() == 0 ? 3 : 0, scarce(7));
  const auto [e, got] = co_await broadcast_value(world, own, 0, asio::as_tuple);
  if (world.rank() != 0 || e) {
    EXPECT_ERROR(e, errc::limit_exceeded, "allocating the value ran out of memory");
    EXPECT(got.empty());
  }
  co_await expect_usable(world);
}

SCENARIO(a_value_ends_early_like_any_collective) {
  if (world.size() == 1) co_return;
  const int late = last_rank(world);
  const std::string text = "text";
  for (const bool by_timeout : std::array{false, true}) {
    const early_end ending(0, world.rank() == 0, by_timeout);
    if (world.rank() == late) co_await world.recv({}, 0);
    const auto [e, got] = co_await broadcast_value(world, text, 0, ending.opts, ending.token());
    if (world.rank() == 0) co_await world.send({}, late);
    EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "broadcast_value: ");
    EXPECT(got.empty());
    co_await expect_usable(world);
  }
}

}  // namespace
}  // namespace convene::test
