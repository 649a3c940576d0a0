#include "comparison.hpp"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

#include "statistics.hpp"

namespace convene::bench {

asio::awaitable<comparison> compare_in_turns(std::size_t rounds, const trial& measured,
                                             const trial& plain) {
  std::vector<double> times;
  std::vector<double> plain_times;
  std::vector<double> ratios;
  co_await measured();
  co_await plain();
  for (std::size_t round = 0; round < rounds; ++round) {
    if (round % 2 == 0) plain_times.push_back(co_await plain());
    times.push_back(co_await measured());
    if (round % 2 == 1) plain_times.push_back(co_await plain());
    ratios.push_back(times.back() / plain_times.back());
  }
  const auto [best, worst] = std::ranges::minmax(ratios);
  co_return comparison{median_of(times), median_of(plain_times), median_of(ratios), best, worst};
}

std::string comparison_heading(std::string_view title, std::string_view baseline) {
  return fmt::format("{:<44} {:>10} {:>10} {:>6} {:>6} {:>6}  target", title, "time", baseline,
                     "ratio", "best", "worst");
}

std::string comparison_row(std::string_view label, const comparison& c, std::string_view target,
                           bool json) {
  const auto layout = fmt::runtime(
      json ? R"("{}": {{"time_us": {}, "plain_us": {}, "ratio": {}, "best": {}, "worst": {}}})"
           : "{:<44} {:>10.2f} {:>10.2f} {:>6.2f} {:>6.2f} {:>6.2f}{}{}");
  return fmt::format(layout, label, 1e6 * c.time, 1e6 * c.plain, c.ratio, c.best, c.worst,
                     target.empty() ? "" : "  ", target);
}

}  // namespace convene::bench
