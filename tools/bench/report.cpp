#include "report.hpp"

#include <cstdio>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace convene::bench {
namespace {

double gigabytes_per_second(const row& r, const measurement& m) {
  return static_cast<double>(r.bytes) / m.seconds / 1e9;
}

std::string columns(const row& r, const std::optional<measurement>& m) {
  if (!m) return fmt::format("{0:>10} {0:>7} {0:>7} {0:>6}", "N/A");
  const double rate = gigabytes_per_second(r, *m);
  return fmt::format("{:10.2f} {:7.2f} {:7.2f} {:6}", m->seconds * 1e6, rate, rate * r.bus_factor,
                     m->wrong);
}

nlohmann::ordered_json to_json(const row& r, const std::optional<measurement>& m) {
  if (!m) return nullptr;
  const double rate = gigabytes_per_second(r, *m);
  return {{"time_us", m->seconds * 1e6},
          {"algbw_gbps", rate},
          {"busbw_gbps", rate * r.bus_factor},
          {"wrong", m->wrong}};
}

std::string_view reduction_name(const plan& p) {
  return reduces(p.op) ? to_string(p.reduction) : "none";
}

}  // namespace

report::report(const plan& p, int ranks) : plan_(p), ranks_(ranks) {
  if (p.json) return;
  fmt::print("# {} on {} ranks\n#{:50}{:^33} {:^33}\n", to_string(p.op), ranks, "", "out-of-place",
             "in-place");
  constexpr auto layout =
      "#{0:>11} {1:>12} {2:>9} {3:>8} {4:>6} {5:>10} {6:>7} {7:>7} {8:>6} {5:>10} {6:>7} {7:>7} "
      "{8:>6}\n";
  fmt::print(layout, "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong");
  fmt::print(layout, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "");
}

void report::add(const row& r) {
  rows_.push_back(r);
  if (plan_.json) return;
  // As in nccl-tests, a root of -1 means none, or each in turn.
  fmt::print("{:12} {:12} {:>9} {:>8} {:6} {} {}\n", r.bytes, r.count, to_string(plan_.type),
             reduction_name(plan_), -1, columns(r, r.out_of_place), columns(r, r.in_place));
  static_cast<void>(std::fflush(stdout));
}

void report::finish() const {
  if (!plan_.json) return;
  auto results = nlohmann::ordered_json::array();
  for (const row& r : rows_) {
    results.push_back({{"bytes", r.bytes},
                       {"count", r.count},
                       {"out_of_place", to_json(r, r.out_of_place)},
                       {"in_place", to_json(r, r.in_place)}});
  }
  const nlohmann::ordered_json all{{"operation", to_string(plan_.op)},
                                   {"ranks", ranks_},
                                   {"dtype", to_string(plan_.type)},
                                   {"reduction", reduction_name(plan_)},
                                   {"results", results}};
  fmt::print("{}\n", all.dump(2));
}

void print_figures(const figure_list& figures, bool json) {
  nlohmann::ordered_json object;
  for (const auto& [name, value] : figures) {
    object[name] = value;
    if (!json) fmt::print("{:<48} {:>11.2f}\n", name, value);
  }
  if (json) fmt::print("{}\n", object.dump());
}

}  // namespace convene::bench
