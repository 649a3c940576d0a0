#pragma once

// Seeded random graphs of int32 tensors, and their serial evaluation, which uses no plan.

#include <cstdint>
#include <vector>

#include <convene/dtype.hpp>
#include <convene/error.hpp>

namespace convene::test {

using numbers = std::vector<std::int32_t>;

struct recipe {
  enum class kind { plain, computed, coroutine, all_reduce, all_gather, reduce_scatter };

  struct item {
    bool is_task() const noexcept { return what <= kind::coroutine; }

    kind what = kind::plain;
    std::vector<int> ranks;
    std::vector<std::size_t> inputs;  ///< A collective's are list after list.
    reduce_op op = reduce_op::sum;
    std::vector<int> given;  ///< The ranks in the order of the communicator, if one is given.
    std::uint64_t salt = 0;
    double scale = 1;  ///< The length of its first input, over that of the graph's.
  };

  struct outcome {
    std::vector<numbers> outputs;
    std::error_code code;
    std::size_t first_result = 0;  ///< Of the item that fails first.
  };

  /// For up to 6 of `size` ranks.
  recipe(std::uint64_t seed, int size);

  outcome evaluate(const numbers& input) const;

  std::vector<item> items;  ///< Node 0 is the input, and their results follow in order.
  std::vector<std::size_t> outputs;
  int driver;
  std::size_t in_flight;
};

/// For some inputs it throws, or gives an odd length.
numbers result_of_task(const recipe::item& task, const std::vector<numbers>& inputs);

numbers random_input(std::uint64_t seed);

}  // namespace convene::test
