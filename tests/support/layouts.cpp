#include "support/layouts.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace convene::test {

shape random_shape(std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(mix(seed));
  std::vector<std::size_t> extents(1 + random() % 4, 1);
  for (std::size_t factor = 2; count > 1; ++factor) {
    for (; count % factor == 0; count /= factor) extents[random() % extents.size()] *= factor;
  }
  if (count == 0) extents[random() % extents.size()] = 0;
  return shape(extents);
}

random_layout::random_layout(dtype type, const shape& extents, std::uint64_t seed, bool keeps_rows)
    : type_(type), dimensions_(extents.dimensions()) {
  std::mt19937_64 random(mix(seed));
  std::vector<std::size_t> order(dimensions_.size());
  std::iota(order.begin(), order.end(), 0);
  if (!order.empty() && random() % 2 == 0)
    std::shuffle(order.begin(), order.end() - (keeps_rows ? 1 : 0), random);
  std::vector<std::size_t> storage(order.size());
  for (std::size_t d = 0; d < order.size(); ++d) {
    dimension& own = dimensions_[d];
    own.in_storage = order[d];
    const std::size_t spare = random() % 2 == 0 ? 0 : 1 + random() % (1 + extents[d] / 4);
    storage[order[d]] = extents[d] + spare;
    own.picks.resize(extents[d] + spare);
    std::iota(own.picks.begin(), own.picks.end(), 0);
    own.is_slice = random() % 3 != 0 || (keeps_rows && d + 1 == order.size());
    if (own.is_slice) {
      std::ranges::rotate(own.picks, own.picks.begin() + static_cast<long>(random() % (spare + 1)));
    } else if (random() % 4 == 0) {
      std::ranges::reverse(own.picks);
    } else {
      std::ranges::shuffle(own.picks, random);
    }
    own.picks.resize(extents[d]);
  }
  storage_ = shape(storage);
}

strided_view random_layout::cut_from(const tensor& storage) const {
  strided_view view = detail::whole_view(storage);
  std::vector<std::size_t> order(dimensions_.size());  // The storage's dimension at each place.
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t d = 0; d < dimensions_.size(); ++d) {
    const dimension& own = dimensions_[d];
    const auto at =
        static_cast<std::size_t>(std::ranges::find(order, own.in_storage) - order.begin());
    const std::size_t first = own.picks.empty() ? 0 : static_cast<std::size_t>(own.picks.front());
    view = own.is_slice ? slice(view, at, first, first + own.picks.size())
                        : blocks(view, own.picks, at);
    view = transposed(view, d, at);
    std::swap(order[d], order[at]);
  }
  return view;
}

std::vector<std::size_t> random_layout::indices() const {
  std::vector<std::size_t> all{0};
  for (const dimension& own : dimensions_) {
    std::size_t stride = 1;
    for (std::size_t d = own.in_storage + 1; d < storage_.dimensions(); ++d) stride *= storage_[d];
    std::vector<std::size_t> finer;
    finer.reserve(all.size() * own.picks.size());
    for (const std::size_t outer : all) {
      for (const std::int64_t pick : own.picks)
        finer.push_back(outer + stride * static_cast<std::size_t>(pick));
    }
    all = std::move(finer);
  }
  return all;
}

bytes random_layout::image(const bytes& elements) const {
  const std::size_t size = size_of(type_);
  bytes storage(storage_.elements() * size, gap);
  if (elements.empty()) return storage;
  const std::vector<std::size_t> places = indices();
  for (std::size_t i = 0; i < places.size(); ++i)
    std::memcpy(&storage[places[i] * size], &elements.at(i * size), size);
  return storage;
}

bool random_layout::spares_gaps(bytes storage) const {
  const std::size_t size = size_of(type_);
  for (const std::size_t place : indices()) std::fill_n(&storage[place * size], size, gap);
  return storage == image({});
}

}  // namespace convene::test
