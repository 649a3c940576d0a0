#include <algorithm>
#include <bit>

#include "cpu/direct.hpp"
#include "cpu/routes.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu::direct {
namespace {

using detail::op_kind;

/// The bytes in `rank`'s block, which is its input; or, for a scatter, its output.
std::size_t block_size(const call& c, int rank) noexcept {
  const detail::op_args& args = c.args;
  if (args.kind == op_kind::all_gather_v)
    return args.extras->recv_counts[static_cast<std::size_t>(rank)] * size_of(c.type);
  return args.kind == op_kind::scatter ? args.out.bytes() : args.in.bytes();
}

/// Scratch for every rank's block: this rank's first, then those of rank - 1, rank - 2 and so on,
/// cyclically. In that order each step sends and receives one contiguous range.
class blocks {
 public:
  explicit blocks(call& c)
      : call_(c),
        starts_(c.pool, static_cast<std::size_t>(c.size) + 1),
        bytes_(c.pool, lay_out()) {}

  /// The blocks of `count` ranks, starting with the one `distance` places behind this rank.
  std::span<std::byte> behind(int distance, int count) const noexcept {
    return bytes_.subspan(start(distance), start(distance + count) - start(distance));
  }

  /// The `size` bytes of `rank`'s block that go into this rank's result.
  const std::byte* part_of(int rank, std::size_t size) const noexcept {
    const std::byte* whole = bytes_.data() + start(call_.ahead(-rank));
    return whole +
           (splits_input(call_.args.kind) ? size * static_cast<std::size_t>(call_.rank) : 0);
  }

 private:
  std::size_t& start(int distance) const noexcept {
    return starts_[static_cast<std::size_t>(distance)];
  }

  std::size_t lay_out() noexcept {
    start(0) = 0;
    for (int d = 0; d < call_.size; ++d)
      start(d + 1) = start(d) + block_size(call_, call_.ahead(-d));
    return starts_.back();
  }

  const call& call_;
  core::pooled_array<std::size_t> starts_;
  core::pooled_array<std::byte> bytes_;
};

void fold_inputs(call& c, const blocks& inputs) {
  const core::pooled_array<const std::byte*> sources(c.pool, static_cast<std::size_t>(c.size));
  for (int rank = 0; rank < c.size; ++rank)
    sources[static_cast<std::size_t>(rank)] = inputs.part_of(rank, c.args.out.bytes());
  kernels::reduce(c.type, c.args.opts.op, c.size, c.args.out.data, sources, c.args.out.count);
}

void copy_inputs(call& c, const blocks& inputs) {
  const routes all(c);
  for (int rank = 0; rank < c.size; ++rank) {
    const std::span<std::byte> to = all.of(rank).receive.value_or(std::span<std::byte>());
    std::copy_n(inputs.part_of(rank, to.size()), to.size(), to.data());
  }
}

/// Bruck's all-gather.
task gather_everywhere(call& c, const blocks& inputs) {
  const request_array requests(c, 2);
  for (int distance = 1; distance < c.size; distance *= 2) {
    const int count = std::min(distance, c.size - distance);
    c.send(requests.at(0), c.ahead(distance), inputs.behind(0, count));
    c.receive(requests.at(1), c.ahead(-distance), inputs.behind(distance, count));
    co_await c.wait(requests);
  }
}

/// This rank's place in a binomial tree, in which its descendants are the ranks just behind it.
struct subtree {
  explicit subtree(const call& c) noexcept
      : lag((c.args.peer - c.rank + c.size) % c.size),
        to_parent(lag & -lag),
        size(lag == 0 ? c.size : std::min(to_parent, c.size - lag)) {}

  int size_of_child(int distance) const noexcept { return std::min(distance, size - distance); }

  int lag;        // How many places this rank is behind the root.
  int to_parent;  // How many places its parent is ahead of it; 0 for the root.
  int size;       // The ranks in its subtree, itself included.
};

task gather_at_root(call& c, const blocks& inputs) {
  const subtree tree(c);
  const request_array one(c, 1);
  for (int d = 1; d < tree.size; d *= 2) {
    c.receive(one.at(0), c.ahead(-d), inputs.behind(d, tree.size_of_child(d)));
    co_await c.wait(one);
  }
  if (tree.to_parent > 0) c.send(one.at(0), c.ahead(tree.to_parent), inputs.behind(0, tree.size));
  co_await c.wait(one);
}

task scatter_from_root(call& c) {
  const blocks pieces(c);
  const subtree tree(c);
  const request_array one(c, 1);
  const std::size_t size = c.args.out.bytes();
  if (tree.to_parent > 0) {
    c.receive(one.at(0), c.ahead(tree.to_parent), pieces.behind(0, tree.size));
    co_await c.wait(one);
  }
  for (int d = 0; tree.to_parent == 0 && d < c.size; ++d) {
    const auto rank = static_cast<std::size_t>(c.ahead(-d));
    std::copy_n(c.args.in.data + rank * size, size, pieces.behind(d, 1).data());
  }
  for (auto d = static_cast<int>(std::bit_floor(static_cast<unsigned>(tree.size - 1))); d > 0;
       d /= 2) {
    c.send(one.at(0), c.ahead(-d), pieces.behind(d, tree.size_of_child(d)));
    co_await c.wait(one);
  }
  std::copy_n(pieces.behind(0, 1).data(), size, c.args.out.data);
}

task gather_and_finish(call& c) {
  const blocks inputs(c);
  const std::span<std::byte> own = inputs.behind(0, 1);
  std::copy_n(c.args.in.data, own.size(), own.data());
  const task gathering =
      is_rooted(c.args.kind) ? gather_at_root(c, inputs) : gather_everywhere(c, inputs);
  co_await gathering;
  if (!c.args.uses_output(c.rank) || c.args.out.count == 0) co_return;
  is_reduction(c.args.kind) ? fold_inputs(c, inputs) : copy_inputs(c, inputs);
}

}  // namespace

task doubling(call& c) {
  return c.args.kind == op_kind::scatter ? scatter_from_root(c) : gather_and_finish(c);
}

}  // namespace convene::cpu::direct
