#include "resharding.hpp"

#include <algorithm>
#include <fstream>

#include <fmt/format.h>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "comparison.hpp"
#include "gpt2.hpp"
#include "harness.hpp"
#include "responsiveness.hpp"

namespace convene::bench {
namespace {

constexpr int trainers = 3;
constexpr int replicas = 2;

/// One rank's rows and columns of a parameter. A vector is one row, which every rank cuts.
struct matrix_part {
  matrix_part(const shape& whole, int rank) : width(whole[whole.dimensions() - 1]), columns(width) {
    const bool trains = rank < trainers;
    const auto cut = [&](std::size_t& first, std::size_t& count) {
      const auto part = static_cast<std::size_t>(trains ? rank : rank - trainers);
      const std::size_t parts = trains ? trainers : replicas;
      first = count * part / parts;
      count = count * (part + 1) / parts - first;
    };
    if (whole.dimensions() == 2) rows = whole[0];
    trains&& whole.dimensions() == 2 ? cut(row, rows) : cut(column, columns);
  }

  std::size_t common_elements(const matrix_part& other) const {
    const auto common = [](std::size_t a, std::size_t a_count, std::size_t b, std::size_t b_count) {
      const std::size_t first = std::max(a, b);
      return std::max(std::min(a + a_count, b + b_count), first) - first;
    };
    return common(row, rows, other.row, other.rows) *
           common(column, columns, other.column, other.columns);
  }

  std::size_t width;
  std::size_t row = 0;
  std::size_t rows = 1;
  std::size_t column = 0;
  std::size_t columns;
};

class sharded_model {
 public:
  sharded_model(communicator world, int width)
      : world_(std::move(world)), trains_(world_.rank() < trainers) {
    std::vector<std::size_t> shared(trainers + replicas);
    for (const auto& [name, whole] : gpt2_shapes(width)) {
      const matrix_part own(whole, world_.rank());
      const bool is_matrix = whole.dimensions() == 2;
      const tensor local(dtype::int32,
                         is_matrix ? shape(own.rows, own.columns) : shape(own.columns));
      (trains_ ? have_ : want_)
          .add(name, local, whole, is_matrix ? shape(own.row, own.column) : shape(own.column));
      parts_.emplace_back(own, local);
      for (int peer = 0; peer < trainers + replicas; ++peer) {
        if ((peer < trainers) != trains_)
          shared[static_cast<std::size_t>(peer)] += own.common_elements(matrix_part(whole, peer));
      }
    }
    packed_.reserve(shared.size());
    for (const std::size_t count : shared) packed_.emplace_back(dtype::int32, shape(count));
  }

  /// The seconds on the slowest rank. The plain sends are one message from each trainer to each
  /// replica, all at once.
  asio::awaitable<double> time(bool by_plain_sends) {
    fill(by_plain_sends);
    co_await world_.barrier();
    const auto start = clock::now();
    std::vector<pending<>> all;
    for (int peer = 0; by_plain_sends && peer < world_.size(); ++peer) {
      const tensor& data = packed_[static_cast<std::size_t>(peer)];
      if (!data.empty())
        all.push_back(trains_ ? world_.send(data, peer, eager) : world_.recv(data, peer, eager));
    }
    if (!by_plain_sends) all.push_back(reshard(world_, have_, want_, eager));
    co_await wait_all(all);
    std::array seconds{seconds_since(start)};
    co_await world_.all_reduce(seconds, seconds, {.op = reduce_op::max});
    if (!by_plain_sends)
      for_each_element([this](int element, int right) { wrong += element != right ? 1 : 0; });
    co_return seconds[0];
  }

  void fill(bool for_plain_sends) const {
    if (!for_plain_sends)
      return for_each_element([this](int& element, int right) { element = trains_ ? right : -1; });
    for (const tensor& data : packed_) std::ranges::fill(data.as<int>(), world_.rank());
  }

  double wrong = 0;

 private:
  template <class Visit>
  void for_each_element(Visit visit) const {
    for (std::size_t number = 0; const auto& [part, local] : parts_) {
      int* element = local.template as<int>().data();
      for (std::size_t r = part.row; r < part.row + part.rows; ++r) {
        for (std::size_t c = part.column; c < part.column + part.columns; ++c)
          visit(*element++, static_cast<int>(number + r * part.width + c));
      }
      ++number;
    }
  }

  communicator world_;
  bool trains_;
  shards have_;
  shards want_;
  std::vector<std::pair<matrix_part, tensor>> parts_;
  std::vector<tensor> packed_;  // For each peer, as many bytes as pass between the two.
};

asio::awaitable<int> compare_resharding(bool json, bool quick) {
  const auto world =
      co_await connect(co_await asio::this_coro::executor, config::from_environment());
  if (world.size() != trainers + replicas)
    throw std::invalid_argument("--reshard needs five ranks");
  sharded_model model(world, quick ? 6 : 768);

  // The first run is the one to weigh, before anything has touched the links' buffers.
  model.fill(false);
  std::ofstream("/proc/self/clear_refs") << 5;  // Lowers the peak to the present level.
  const double before = peak_mebibytes();
  co_await model.time(false);
  const double memory = peak_mebibytes() - before;

  const trial measured = [&] { return model.time(false); };
  const trial baseline = [&] { return model.time(true); };
  const comparison result = co_await compare_in_turns(quick ? 1 : 15, measured, baseline);
  std::array worst{memory, model.wrong};
  co_await world.all_reduce(worst, worst, {.op = reduce_op::max});
  const std::string row =
      comparison_row("GPT-2, 3 row shards to 2 column shards", result, "1.3", json);
  if (world.rank() == 0 && json) {
    fmt::print(R"({{"link": "{}", "wrong": {}, "comparisons": {{{}}}, "memory_mib": {}}})"
               "\n",
               world.transport(trainers), worst[1], row, worst[0]);
  } else if (world.rank() == 0) {
    fmt::print(
        "Over {}, against plain sends, with {} wrong elements.\n\n{}\n{}\n\n"
        "The first one took at most {:.1f} MiB more on any rank (target: under 32).\n",
        world.transport(trainers), worst[1], comparison_heading("Microseconds", "plain"), row,
        worst[0]);
  }
  co_await world.close();
  co_return worst[1] == 0 ? 0 : 1;
}

}  // namespace

int measure_resharding(bool json, bool quick) {
  asio::io_context io;
  return run_for_result(io, asio::co_spawn(io, compare_resharding(json, quick), asio::use_future));
}

}  // namespace convene::bench
