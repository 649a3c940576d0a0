#pragma once

#include <optional>
#include <vector>

#include "plan.hpp"

namespace convene::bench {

struct measurement {
  double seconds = 0;
  std::size_t wrong = 0;
};

struct row {
  std::size_t bytes = 0;
  std::size_t count = 0;
  double bus_factor = 0;
  measurement out_of_place;
  std::optional<measurement> in_place;
};

/// Prints a table with the columns of nccl-tests, a row at a time; or JSON, at the end.
class report {
 public:
  report(const plan& p, int ranks);

  void add(const row& r);
  void finish() const;

 private:
  const plan& plan_;
  int ranks_;
  std::vector<row> rows_;
};

/// Each name includes its unit.
using figure_list = std::vector<std::pair<std::string, double>>;

/// Prints one figure on each line, or all as a JSON object.
void print_figures(const figure_list& figures, bool json);

}  // namespace convene::bench
