#pragma once

// The kinds of operation on a communicator, and a table of what is true of each.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace convene::detail {

/// These values travel between ranks, so a new one goes last. It needs a row in `op_trait::table`.
/// Those that `operation_kind` has too have the same values there.
enum class op_kind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  barrier,
  all_gather,
  all_gather_v,
  gather,
  scatter,
  all_to_all,
  all_to_all_v,
  send,
  recv,
  split,
  shrink,
  failed,
  close,
  send_bundle,
  recv_bundle,
  recv_offer,
  accept,
  write,
  read,
  wait_unused,
  serve,
  get,
  broadcast_bundle,
  all_gather_tensor,
  all_gather_list,
  reduce_scatter_tensor,
  reduce_scatter_list,
  all_reduce_list,
  compile,
};

namespace op_trait {

enum : unsigned {
  collective = 1U << 0,    ///< The mesh runs it as one collective.
  has_prologue = 1U << 1,  ///< It is composed, and its first sub-operation is a collective.
  offloadable = 1U << 2,   ///< It is also an `operation_kind`, which a backend may carry out.
  reduces = 1U << 3,       ///< It applies `options::op`.
  rooted = 1U << 4,        ///< `op_args::peer` is its root.
  paired = 1U << 5,        ///< `op_args::peer` is the rank at its other end.
  scatters = 1U << 6,      ///< Its input is equal pieces, one for each rank.
  allocating = 1U << 7,    ///< It is a collective that allocates its output.
  list_input = 1U << 8,    ///< Its input is a list of tensors.
  untimed = 1U << 9,       ///< It may rightly wait for ever, so `config::timeout` does not apply.
  background = 1U << 10,   ///< A communicator that is closing does not wait for it.
};

struct row {
  op_kind kind;
  std::string_view name;
  std::uint16_t traits;
};

inline constexpr auto table = std::to_array<row>({
    {op_kind::all_reduce, "all_reduce", collective | offloadable | reduces},
    {op_kind::reduce, "reduce", collective | offloadable | reduces | rooted},
    {op_kind::reduce_scatter, "reduce_scatter", collective | offloadable | reduces | scatters},
    {op_kind::broadcast, "broadcast", collective | offloadable | rooted},
    {op_kind::barrier, "barrier", collective | offloadable},
    {op_kind::all_gather, "all_gather", collective | offloadable},
    {op_kind::all_gather_v, "all_gather_v", collective | offloadable},
    {op_kind::gather, "gather", collective | offloadable | rooted},
    {op_kind::scatter, "scatter", collective | offloadable | rooted | scatters},
    {op_kind::all_to_all, "all_to_all", collective | offloadable | scatters},
    {op_kind::all_to_all_v, "all_to_all_v", collective | offloadable},
    {op_kind::send, "send", offloadable | paired | untimed},
    {op_kind::recv, "recv", offloadable | paired | untimed},
    {op_kind::split, "split", collective},
    {op_kind::shrink, "shrink", 0},
    {op_kind::failed, "failed", untimed | background},
    {op_kind::close, "close", background},
    {op_kind::send_bundle, "send_bundle", paired | untimed},
    {op_kind::recv_bundle, "recv_bundle", paired | untimed},
    {op_kind::recv_offer, "recv_offer", paired | untimed},
    {op_kind::accept, "accept", paired | untimed},
    {op_kind::write, "write", untimed},
    {op_kind::read, "read", untimed},
    {op_kind::wait_unused, "wait_unused", untimed},
    {op_kind::serve, "serve", untimed | background},
    {op_kind::get, "get", paired},
    {op_kind::broadcast_bundle, "broadcast_bundle", has_prologue | rooted},
    {op_kind::all_gather_tensor, "all_gather_tensor", has_prologue | allocating},
    {op_kind::all_gather_list, "all_gather_list", has_prologue | allocating},
    {op_kind::reduce_scatter_tensor, "reduce_scatter_tensor", has_prologue | allocating | reduces},
    {op_kind::reduce_scatter_list, "reduce_scatter_list",
     has_prologue | allocating | reduces | list_input},
    {op_kind::all_reduce_list, "all_reduce_list", has_prologue | allocating | reduces | list_input},
    {op_kind::compile, "compile", has_prologue | rooted},
});

/// The same by value, for speed. A peer may send a value that is in no row, which has no traits.
inline constexpr auto by_value = [] {
  std::array<std::uint16_t, 256> traits{};
  for (const row& r : table) traits[static_cast<std::size_t>(r.kind)] = r.traits;
  return traits;
}();

}  // namespace op_trait

/// Whether `kind` has any of `traits`.
constexpr bool has_trait(op_kind kind, unsigned traits) noexcept {
  return (op_trait::by_value[static_cast<std::size_t>(kind)] & traits) != 0;
}

/// A composed collective is not one in this sense: it `has_prologue`.
constexpr bool is_collective(op_kind kind) noexcept {
  return has_trait(kind, op_trait::collective);
}
constexpr bool is_reduction(op_kind kind) noexcept { return has_trait(kind, op_trait::reduces); }
constexpr bool is_rooted(op_kind kind) noexcept { return has_trait(kind, op_trait::rooted); }
constexpr bool suits_backend(op_kind kind) noexcept {
  return has_trait(kind, op_trait::offloadable);
}

std::string_view to_string(op_kind kind) noexcept;

}  // namespace convene::detail
