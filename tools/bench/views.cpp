#include "views.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "comparison.hpp"
#include "harness.hpp"

namespace convene::bench {
namespace {

/// A view in a matrix of its own, and where the view's elements are in that.
struct sample_view {
  /// Sets the elements to their numbers on rank 0, and spoils them on rank 1.
  void fill(int rank) const {
    const std::span<int> all = matrix.as<int>();
    const std::size_t columns = view.shape()[1];
    for (std::size_t r = 0; r < row_starts.size(); ++r) {
      for (std::size_t c = 0; c < columns; ++c)
        all[row_starts[r] + c * step] = rank == 0 ? static_cast<int>(r * columns + c) : 0;
    }
  }

  std::size_t count_wrong() const {
    const std::span<int> all = matrix.as<int>();
    const std::size_t columns = view.shape()[1];
    std::size_t wrong = 0;
    for (std::size_t r = 0; r < row_starts.size(); ++r) {
      for (std::size_t c = 0; c < columns; ++c)
        wrong += std::cmp_not_equal(all[row_starts[r] + c * step], r * columns + c) ? 1U : 0U;
    }
    return wrong;
  }

  tensor matrix;
  strided_view view;
  std::vector<std::size_t> row_starts;
  std::size_t step = 1;  ///< From one element of a row to the next.
};

/// The first `columns` of a matrix that is `width` wide.
sample_view sliced(std::size_t rows, std::size_t columns, std::size_t width) {
  const tensor matrix(dtype::int32, shape(rows, width));
  sample_view made{matrix, slice(matrix, 1, 0, columns), std::vector<std::size_t>(rows)};
  for (std::size_t r = 0; r < rows; ++r) made.row_starts[r] = r * width;
  return made;
}

/// Blocks that `seed` picks from a pool of twice as many.
sample_view paged(std::size_t count, std::size_t columns, int seed) {
  const tensor pool(dtype::int32, shape(2 * count, columns));
  std::vector<std::size_t> ids(2 * count);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::shuffle(ids, std::mt19937(static_cast<unsigned>(seed)));
  ids.resize(count);
  sample_view made{pool, blocks(pool, ids), ids};
  for (std::size_t& start : made.row_starts) start *= columns;
  return made;
}

sample_view turned(std::size_t rows, std::size_t columns) {
  const tensor matrix(dtype::int32, shape(columns, rows));
  sample_view made{matrix, transposed(matrix, 0, 1), std::vector<std::size_t>(rows), rows};
  std::iota(made.row_starts.begin(), made.row_starts.end(), 0);
  return made;
}

enum class carrier { send, keyed, all_reduce };

/// The seconds that it takes, on the slower rank, to get rank 0's elements to rank 1.
asio::awaitable<double> time_view(communicator world, const sample_view& data, carrier by,
                                  std::uint64_t& wrong) {
  data.fill(world.rank());
  co_await world.barrier();
  const auto start = clock::now();
  if (by == carrier::all_reduce) {
    co_await world.all_reduce(data.view, data.view);
  } else if (by == carrier::send && world.rank() == 0) {
    co_await world.send(data.view, 1);
  } else if (by == carrier::send) {
    co_await world.recv(data.view, 0);
  } else if (world.rank() == 0) {
    co_await send_keyed(world, "request", bundle().add("kv", data.view), 1);
  } else {
    co_await recv_keyed(world, "request", 0, intake::into(bundle().add("kv", data.view)));
  }
  std::array seconds{seconds_since(start)};
  co_await world.all_reduce(seconds, seconds, {.op = reduce_op::max});
  wrong += data.count_wrong();
  co_return seconds[0];
}

asio::awaitable<int> compare_views(bool json, bool quick) {
  const auto world =
      co_await connect(co_await asio::this_coro::executor, config::from_environment());
  if (world.size() != 2) throw std::invalid_argument("--views needs two ranks");
  const std::size_t count = quick ? 24 : 2400;
  constexpr std::size_t columns = 4096;
  const sample_view plain = sliced(count, columns, columns);
  std::array<std::uint64_t, 1> wrong{};
  std::vector<std::string> rows;
  const auto compare = [&](std::string label, sample_view data, carrier by,
                           std::string_view target = {}) -> asio::awaitable<void> {
    const trial measured = [&] { return time_view(world, data, by, wrong[0]); };
    const trial baseline = [&] {
      return time_view(world, plain, by == carrier::keyed ? carrier::send : by, wrong[0]);
    };
    const comparison result = co_await compare_in_turns(quick ? 1 : 21, measured, baseline);
    rows.push_back(comparison_row(label, result, target, json));
  };
  const std::string_view goal = "1.3 over TCP, 1.5 over shared memory";
  // Each is named first, since g++ 12 would destroy an aggregate in a `co_await` twice.
  sample_view data = paged(count, columns, world.rank());
  co_await compare(fmt::format("{} blocks of 16 KiB, send", count), data, carrier::send, goal);
  co_await compare(fmt::format("{} blocks of 16 KiB, send_keyed", count), data, carrier::keyed,
                   goal);
  data = paged(64 * count, columns / 64, world.rank());
  co_await compare(fmt::format("{} blocks of 256 B, send", 64 * count), data, carrier::send);
  data = sliced(8 * count, columns / 8, columns / 4);
  co_await compare("Half of each row of 4 KiB, send", data, carrier::send);
  co_await compare("Half of each row of 4 KiB, all_reduce", data, carrier::all_reduce);
  data = world.rank() == 0 ? turned(count, columns) : plain;
  co_await compare("Transposed at the sender, send", data, carrier::send);

  co_await world.all_reduce(wrong, wrong);
  if (world.rank() == 0 && json) {
    fmt::print(R"({{"link": "{}", "wrong": {}, "comparisons": {{{}}}}})"
               "\n",
               world.transport(1), wrong[0], fmt::join(rows, ", "));
  } else if (world.rank() == 0) {
    fmt::print("Over {}, against as many contiguous bytes, with {} wrong elements.\n\n{}\n{}\n",
               world.transport(1), wrong[0], comparison_heading("Microseconds", "contiguous"),
               fmt::join(rows, "\n"));
  }
  co_await world.close();
  co_return wrong[0] == 0 ? 0 : 1;
}

}  // namespace

int measure_views(bool json, bool quick) {
  asio::io_context io;
  return run_for_result(io, asio::co_spawn(io, compare_views(json, quick), asio::use_future));
}

}  // namespace convene::bench
