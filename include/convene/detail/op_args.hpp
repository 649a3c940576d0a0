#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <string_view>
#include <vector>

#include <convene/options.hpp>
#include <convene/tensor_view.hpp>

namespace convene::detail {

/// These values travel between ranks. The first thirteen are `operation_kind`'s.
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

  // These are composed operations, which start some of the above.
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

std::string_view to_string(op_kind kind) noexcept;

constexpr bool is_reduction(op_kind kind) noexcept { return kind <= op_kind::reduce_scatter; }
constexpr bool is_collective(op_kind kind) noexcept {
  return kind < op_kind::send || kind == op_kind::split;
}
constexpr bool suits_backend(op_kind kind) noexcept { return kind <= op_kind::recv; }
constexpr bool is_rooted(op_kind kind) noexcept {
  return kind == op_kind::reduce || kind == op_kind::broadcast || kind == op_kind::gather ||
         kind == op_kind::scatter;
}

/// A view without its shape, which operations ignore. `Byte` is `std::byte`, const or not.
template <class Byte>
struct buffer {
  buffer(Byte* bytes, std::size_t elements, dtype element) noexcept
      : data(bytes), count(elements), type(element) {}

  template <class Void>
  explicit buffer(const tensor_base<Void>& view) noexcept
      : data(static_cast<Byte*>(view.data())),
        count(view.size()),
        type(view.dtype()),
        where(view.device()) {}

  std::size_t bytes() const noexcept { return count * size_of(type); }

  /// Whether it was given as `{}`, which says nothing about the dtype.
  bool omitted() const noexcept { return data == nullptr && count == 0 && type == dtype::uint8; }

  Byte* data;
  std::size_t count;
  dtype type;
  device where;
};

/// A copy of one call's arguments.
struct op_args {
  op_args(op_kind what, const const_tensor_view& input, const tensor_view& output, int root_or_peer,
          const options& settings) noexcept
      : kind(what), peer(root_or_peer), in(input), out(output), opts(settings) {}

  op_args&& with_counts(std::span<const std::size_t> sent,
                        std::span<const std::size_t> received) && noexcept {
    try {
      send_counts.assign(sent.begin(), sent.end());
      recv_counts.assign(received.begin(), received.end());
    } catch (const std::bad_alloc&) {
      lacks_counts = true;
    }
    return std::move(*this);
  }

  op_args&& with_color(int group, int place) && noexcept {
    color = group;
    key = place;
    return std::move(*this);
  }

  bool reads_input(int rank) const noexcept {
    if (kind == op_kind::scatter) return rank == peer;
    return kind != op_kind::broadcast && kind != op_kind::recv;
  }

  bool uses_output(int rank) const noexcept {
    if (kind == op_kind::reduce || kind == op_kind::gather) return rank == peer;
    return kind != op_kind::send;
  }

  op_kind kind;
  bool internal = false;      ///< Started by the library for itself: not counted or observed.
  bool lacks_counts = false;  ///< There was no memory to copy them to.
  int peer;                   ///< The root or the other end, as a rank of the communicator.
  int color = 0;
  int key = 0;
  buffer<const std::byte> in;
  buffer<std::byte> out;
  options opts;
  std::vector<std::size_t> send_counts;
  std::vector<std::size_t> recv_counts;
};

}  // namespace convene::detail
