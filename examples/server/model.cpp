#include "model.hpp"

#include <algorithm>
#include <cstdlib>

namespace model {
namespace {

using row = std::array<std::int16_t, width>;

// Weights and activations are quantised to within this of zero.
constexpr int largest = 127;

std::uint64_t splitmix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// A row depends only on where it is, so a rank makes its own and no others.
row seeded_row(std::uint64_t seed, std::uint64_t matrix, std::uint64_t index) {
  std::uint64_t state = splitmix(splitmix(seed) + matrix) + index;
  row result{};
  for (std::int16_t& weight : result) {
    state = splitmix(state);
    weight = static_cast<std::int16_t>(static_cast<int>(state % (2 * largest + 1)) - largest);
  }
  return result;
}

row normalize(std::span<const std::int32_t> token) {
  std::int64_t peak = 1;
  for (const std::int64_t x : token) peak = std::max(peak, std::abs(x));
  const std::int64_t scale = (std::int64_t{largest} << 32) / peak;
  row result{};
  for (std::size_t i = 0; i < width; ++i) {
    result[i] = static_cast<std::int16_t>((token[i] * scale) >> 32);
  }
  return result;
}

}  // namespace

shard::shard(const settings& whole, int rank, int ranks)
    : seed_(whole.seed), adds_residual_(rank == 0), layers_(whole.layers) {
  const auto first_of = [&](int r) {
    return whole.hidden * static_cast<std::size_t>(r) / static_cast<std::size_t>(ranks);
  };
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    for (std::size_t index = first_of(rank); index < first_of(rank + 1); ++index) {
      layers_[layer].push_back({.up = seeded_row(seed_, 2 * layer + 1, index),
                                .down = seeded_row(seed_, 2 * layer + 2, index)});
    }
  }
}

std::size_t shard::tokens_per_slice() const {
  const std::size_t per_token = 2 * width * (layers_.front().size() + 1);
  return std::max<std::size_t>(1, (1 << 20) / per_token);
}

std::vector<std::int32_t> shard::tokenize(std::string_view text) const {
  std::vector<std::int32_t> tokens;
  tokens.reserve(text.size() * width);
  for (std::size_t position = 0; position < text.size(); ++position) {
    const row token =
        seeded_row(seed_, 0, position << 8 | static_cast<std::uint8_t>(text[position]));
    tokens.insert(tokens.end(), token.begin(), token.end());
  }
  return tokens;
}

void shard::apply(std::size_t layer, std::span<std::int32_t> tokens) const {
  for (; !tokens.empty(); tokens = tokens.subspan(width)) {
    const row input = normalize(tokens.first(width));
    std::array<std::int32_t, width> output{};
    if (adds_residual_) {
      for (std::size_t i = 0; i < width; ++i) output[i] = input[i] * 1024;
    }
    for (const unit& u : layers_[layer]) {
      std::int32_t dot = 0;
      for (std::size_t i = 0; i < width; ++i) dot += input[i] * u.up[i];
      const auto activation = static_cast<std::int16_t>(std::clamp(dot >> 9, 0, largest));
      for (std::size_t i = 0; i < width; ++i) output[i] += activation * u.down[i];
    }
    std::ranges::copy(output, tokens.begin());
  }
}

std::vector<std::int32_t> sum_tokens(std::span<const std::int32_t> tokens) {
  std::vector<std::int32_t> total(width);
  for (; !tokens.empty(); tokens = tokens.subspan(width)) {
    const row token = normalize(tokens.first(width));
    for (std::size_t i = 0; i < width; ++i) total[i] += token[i];
  }
  return total;
}

}  // namespace model
