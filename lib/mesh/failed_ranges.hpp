#pragma once

#include <cstdint>
#include <map>

#include <convene/error.hpp>

#include "mesh/quota_charge.hpp"

namespace convene::mesh {

/// The collectives that failed elsewhere before this rank started them, each with its first cause.
class failed_ranges {
 public:
  /// Adds those of [`first`, `end`) that are not here yet, and charges new ranges to `account`.
  void add(std::uint64_t first, std::uint64_t end, const error& cause, quota_account& account);

  /// Why `sequence` failed; empty if it has not.
  error find(std::uint64_t sequence) const noexcept;

  /// As `find`, and erases a range that ends with `sequence`. Call it for each number in order.
  error take(std::uint64_t sequence) noexcept {
    if (ranges_.empty()) return {};
    error cause = find(sequence);
    if (ranges_.begin()->second.end <= sequence + 1) ranges_.erase(ranges_.begin());
    return cause;
  }

  std::size_t size() const noexcept { return ranges_.size(); }
  std::size_t weight_on(const quota_account& account) const noexcept;
  void clear() noexcept { ranges_.clear(); }

 private:
  struct range {
    std::uint64_t end;
    error cause;
    quota_charge charge;
  };

  std::map<std::uint64_t, range> ranges_;  // By first number; they do not overlap.
};

}  // namespace convene::mesh
