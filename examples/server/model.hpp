// The model: a stack of MLP blocks that turns a text, one token a byte, into an embedding.
//
// Each block is split as in Megatron-LM. A rank holds some of the hidden units, which are columns
// of the first matrix and rows of the second, so one sum across the ranks completes the block. The
// arithmetic is in integers, so that sum has the same bits however the units are divided.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace model {

/// The numbers for each token.
inline constexpr std::size_t width = 64;

/// With more, a block's sums could overflow.
inline constexpr std::size_t max_hidden = 65536;

struct settings {
  std::size_t layers = 4;
  std::size_t hidden = 256;
  std::uint64_t seed = 1;

  bool operator==(const settings&) const = default;
};

/// One rank's share of the weights. It is immutable, so any number of threads may use it.
class shard {
 public:
  shard(const settings& whole, int rank, int ranks);

  std::size_t layers() const { return layers_.size(); }

  /// How many tokens make about a million multiplications in one layer.
  std::size_t tokens_per_slice() const;

  /// The first layer's input: `width` numbers for each byte of `text`.
  std::vector<std::int32_t> tokenize(std::string_view text) const;

  /// Replaces each token's input with this rank's part of its output. The parts of all ranks add
  /// up to the next layer's input.
  void apply(std::size_t layer, std::span<std::int32_t> tokens) const;

 private:
  struct unit {
    std::array<std::int16_t, width> up;
    std::array<std::int16_t, width> down;
  };

  std::uint64_t seed_;
  bool adds_residual_;
  std::vector<std::vector<unit>> layers_;
};

/// The embedding of a text, from the last layer's output.
std::vector<std::int32_t> sum_tokens(std::span<const std::int32_t> tokens);

}  // namespace model
