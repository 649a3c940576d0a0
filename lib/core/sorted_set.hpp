#pragma once

#include <algorithm>
#include <vector>

namespace convene::core {

/// `items` in order, with no duplicates.
template <class T>
std::vector<T> sorted_set(std::vector<T> items) {
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
  return items;
}

}  // namespace convene::core
