#pragma once

#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include <convene/shape.hpp>

namespace convene::bench {

/// With a width of 768, these are the names and shapes of the parameters of GPT-2 small.
inline std::vector<std::pair<std::string, shape>> gpt2_shapes(int width) {
  std::vector<std::pair<std::string, shape>> all{{"wte.weight", shape(50'257, width)},
                                                 {"wpe.weight", shape(1024, width)}};
  const auto add_layer = [&](const std::string& name, const shape& extents) {
    all.emplace_back(name + ".weight", extents);
    all.emplace_back(name + ".bias", shape(extents[extents.dimensions() - 1]));
  };
  for (int block = 0; block < 12; ++block) {
    add_layer(fmt::format("h.{}.ln_1", block), shape(width));
    add_layer(fmt::format("h.{}.attn.c_attn", block), shape(width, 3 * width));
    add_layer(fmt::format("h.{}.attn.c_proj", block), shape(width, width));
    add_layer(fmt::format("h.{}.ln_2", block), shape(width));
    add_layer(fmt::format("h.{}.mlp.c_fc", block), shape(width, 4 * width));
    add_layer(fmt::format("h.{}.mlp.c_proj", block), shape(4 * width, width));
  }
  add_layer("ln_f", shape(width));
  return all;
}

}  // namespace convene::bench
