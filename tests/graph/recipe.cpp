#include "graph/recipe.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>

#include "support/oracle.hpp"

namespace convene::test {
namespace {

using item_kind = recipe::kind;

class recipe_writer {
 public:
  recipe_writer(recipe& made, std::uint64_t seed, int size)
      : made_(made), random_(seed), ranks_(static_cast<std::size_t>(size)) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    made.driver = ranks_[below(ranks_.size())];
    made.in_flight = 1 + below(6);
    shuffle(ranks_);
    ranks_.resize(std::min<std::size_t>(6, ranks_.size() - (size > 1 && below(4) == 0 ? 1 : 0)));
    for (std::size_t left = 1 + below(10); left > 0; --left) {
      if (below(3) == 0) {
        add_collective();
      } else {
        add_task(ranks_[below(ranks_.size())]);
      }
    }
    for (std::size_t number = 0; number < nodes_.size(); ++number) {
      if (!nodes_[number].used || below(10) == 0) made.outputs.push_back(number);
    }
    if (below(4) == 0) made.outputs.push_back(made.outputs.front());
    shuffle(made.outputs);
  }

 private:
  struct known {
    int rank;
    double scale;
    bool used = false;
  };

  std::size_t below(std::size_t bound) { return random_() % bound; }

  template <class T>
  void shuffle(std::vector<T>& all) {
    for (std::size_t i = all.size(); i > 1; --i) std::swap(all[i - 1], all[below(i)]);
  }

  std::size_t add_task(int rank) {
    recipe::item task;
    task.what = static_cast<item_kind>(below(3));
    task.ranks = {rank};
    task.salt = random_();
    for (std::size_t left = 1 + below(3); left > 0; --left) {
      task.inputs.push_back(std::max(below(nodes_.size()), below(nodes_.size())));
      nodes_[task.inputs.back()].used = true;
    }
    task.scale = nodes_[task.inputs.front()].scale;
    made_.items.push_back(task);
    nodes_.push_back({rank, 1});
    return nodes_.size() - 1;
  }

  /// The latest of that rank that will do, which may be a collective's; or else a new one.
  std::size_t operand(int rank, double scale) {
    for (std::size_t number = nodes_.size(); number-- > 0;) {
      if (nodes_[number].rank == rank && nodes_[number].scale == scale && below(4) > 0)
        return number;
    }
    return add_task(rank);
  }

  void add_collective() {
    recipe::item c;
    c.what = static_cast<item_kind>(3 + below(3));
    c.op = std::array{reduce_op::sum, reduce_op::max, reduce_op::min}[below(3)];
    shuffle(c.ranks = ranks_);
    c.ranks.resize(1 + std::max(below(ranks_.size()), below(ranks_.size())));
    if (below(2) == 0) std::ranges::sort(c.ranks);
    if (below(4) == 0) shuffle(c.given = c.ranks);
    const std::size_t lists = c.what == item_kind::all_reduce ? 1 + below(3) : 1;
    const double wanted = below(8) == 0 ? nodes_.back().scale : 1;
    for (std::size_t list = 0; list < lists; ++list) {
      for (const int rank : c.ranks) c.inputs.push_back(operand(rank, wanted));
    }
    const auto members = static_cast<double>(c.ranks.size());
    for (const std::size_t number : c.inputs) {
      nodes_[number].used = true;
      double scale = nodes_[number].scale;
      if (c.what == item_kind::all_gather) scale *= members;
      if (c.what == item_kind::reduce_scatter) scale /= members;
      nodes_.push_back({nodes_[number].rank, scale});
    }
    made_.items.push_back(c);
  }

  recipe& made_;
  std::mt19937_64 random_;
  std::vector<int> ranks_;
  std::vector<known> nodes_{{-1, 1}};
};

std::int32_t combine(reduce_op op, std::int32_t a, std::int32_t b) {
  if (op != reduce_op::sum) return op == reduce_op::max ? std::max(a, b) : std::min(a, b);
  return static_cast<std::int32_t>(static_cast<std::uint32_t>(a) + static_cast<std::uint32_t>(b));
}

/// Appends the results of one list. Throws the code that the ranks would get.
void evaluate_list(const recipe::item& c, std::span<const numbers> in, std::vector<numbers>& out) {
  const std::vector<int>& order = c.given.empty() ? c.ranks : c.given;
  const auto index_in = [](const std::vector<int>& ranks, int rank) {
    return static_cast<std::size_t>(std::ranges::find(ranks, rank) - ranks.begin());
  };
  const bool scatters = c.what == item_kind::reduce_scatter;
  if (scatters && std::ranges::any_of(in, [&](const numbers& n) { return n.size() % in.size(); }))
    throw exception(error(errc::invalid_argument));
  if (std::ranges::any_of(in, [&](const numbers& n) { return n.size() != in[0].size(); }))
    throw exception(error(errc::mismatch));
  numbers whole = in[index_in(c.ranks, order[0])];
  for (const int rank : std::span(order).subspan(1)) {
    const numbers& next = in[index_in(c.ranks, rank)];
    if (c.what == item_kind::all_gather) {
      whole.insert(whole.end(), next.begin(), next.end());
    } else {
      for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = combine(c.op, whole[i], next[i]);
    }
  }
  const std::size_t length = scatters ? whole.size() / in.size() : whole.size();
  for (const int rank : c.ranks) {
    const auto piece =
        std::span(whole).subspan(scatters ? index_in(order, rank) * length : 0, length);
    out.emplace_back(piece.begin(), piece.end());
  }
}

}  // namespace

recipe::recipe(std::uint64_t seed, int size) { recipe_writer(*this, seed, size); }

/// Every node leads to an output, so the first item to fail is the one that is reported.
recipe::outcome recipe::evaluate(const numbers& input) const {
  std::vector<numbers> nodes{input};
  for (const item& each : items) {
    const std::size_t first = nodes.size();
    std::vector<numbers> in;
    in.reserve(each.inputs.size());
    for (const std::size_t number : each.inputs) in.push_back(nodes[number]);
    try {
      if (each.is_task()) nodes.push_back(result_of_task(each, in));
      for (std::size_t i = 0; !each.is_task() && i < in.size(); i += each.ranks.size())
        evaluate_list(each, std::span(in).subspan(i, each.ranks.size()), nodes);
    } catch (const exception& e) {
      return {{}, e.code(), first};
    } catch (const std::domain_error&) {
      return {{}, errc::invalid_argument, first};
    }
  }
  outcome result;
  for (const std::size_t number : outputs) result.outputs.push_back(nodes[number]);
  return result;
}

numbers result_of_task(const recipe::item& task, const std::vector<numbers>& inputs) {
  std::uint64_t hash = task.salt;
  for (const numbers& in : inputs) {
    hash = mix(hash + in.size());
    for (const std::int32_t n : in) hash = hash * 1000003 + static_cast<std::uint32_t>(n);
  }
  hash = mix(hash);
  if (hash % 61 == 0) throw std::domain_error("an unlucky input");
  const auto length = std::lround(static_cast<double>(inputs[0].size()) / task.scale);
  numbers result(static_cast<std::size_t>(length) + (hash % 61 == 1 ? 1 : 0));
  for (std::int32_t& n : result) n = static_cast<std::int32_t>((hash = hash * 69069 + 1) >> 32U);
  return result;
}

numbers random_input(std::uint64_t seed) {
  // Any number of ranks divides these. The last is too much for a channel to copy.
  constexpr std::array<std::size_t, 8> lengths{0, 60, 60, 60, 60, 120, 600, 9000};
  const auto first = static_cast<std::int32_t>(mix(seed + 1) % 1000000);
  numbers input(lengths[mix(seed) % lengths.size()]);
  std::iota(input.begin(), input.end(), first);
  return input;
}

}  // namespace convene::test
