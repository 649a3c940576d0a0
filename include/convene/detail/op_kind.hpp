#pragma once

// The kinds of operation on a communicator, and a table of each one's name and traits.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace convene::detail {

/// These values are sent between ranks, so a new one goes last. Add its row to `op_trait::table`.
/// Each `offloadable` kind has the same value in the public `operation_kind`.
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
  send_recv,
  open_queue,
  take_turn,
  finish,
  agree,
  send_keyed,
  recv_keyed,
  admit,
  join,
  reshard,
  broadcast_value,
  all_to_all_rows,
};

namespace op_trait {

/// Each comment says what a trait means for an operation, and then which code reads it.
enum : unsigned {
  /// It is a plain collective. `mesh` matches it by sequence number and not by tag, and `comm`
  /// starts it as a collective and sends status queries if it waits long.
  collective = 1U << 0,
  /// It is a composed collective, whose first step is a plain one, such as `run_prologue`'s. `comm`
  /// reports the sequence number of that step as the operation's own.
  has_prologue = 1U << 1,
  /// It is also an `operation_kind`. `comm` may hand it to NCCL or to a user's backend.
  offloadable = 1U << 2,
  /// It applies `options::op`. `comm` checks that against the dtype and puts it in the signature;
  /// `cpu`, the backends and the allocating collectives reduce the data instead of copying it.
  reduces = 1U << 3,
  /// `op_args::peer` is its root. `comm` puts that in the `operation_record` and in a plain
  /// collective's signature, and `cpu`'s doubling algorithm gathers at the root only.
  rooted = 1U << 4,
  /// `op_args::peer` is the rank at its other end. `comm` puts that in the `operation_record`.
  paired = 1U << 5,
  /// Its input is equal pieces, one for each rank. `cpu` sends each rank only its own piece.
  scatters = 1U << 6,
  /// It is a collective that allocates its output. `transfer` starts it with `start_allocating`.
  allocating = 1U << 7,
  /// It is an allocating collective whose input is a list of tensors. Only `transfer` reads this.
  list_input = 1U << 8,
  /// It may rightly wait for ever. `comm_op` applies `options::timeout`, but not `config::timeout`.
  untimed = 1U << 9,
  /// A closing communicator does not wait for it, since `comm_op` does not count it. If it is
  /// composed, `composed_op` has it end, with success, when the communicator closes.
  background = 1U << 10,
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
    {op_kind::send_recv, "send_recv", has_prologue},
    {op_kind::open_queue, "open_queue", has_prologue},
    {op_kind::take_turn, "take_turn", has_prologue | untimed},
    {op_kind::finish, "finish", untimed},
    {op_kind::agree, "agree", 0},
    {op_kind::send_keyed, "send_keyed", paired | untimed},
    {op_kind::recv_keyed, "recv_keyed", paired | untimed},
    {op_kind::admit, "admit", has_prologue | rooted},
    {op_kind::join, "join", has_prologue},
    {op_kind::reshard, "reshard", has_prologue},
    {op_kind::broadcast_value, "broadcast_value", has_prologue | rooted},
    {op_kind::all_to_all_rows, "all_to_all_rows", has_prologue},
});

/// The traits in `table`, indexed by kind. It covers every byte, since a peer may send any value.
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

/// False for a composed collective, which has the trait `has_prologue` instead.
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
