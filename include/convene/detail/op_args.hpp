#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include <convene/detail/copy_on_write.hpp>
#include <convene/detail/op_kind.hpp>
#include <convene/options.hpp>
#include <convene/strided_view.hpp>

namespace convene {

/// As the peer of a receive: whichever rank's message has come first.
inline constexpr int any_rank = std::numeric_limits<int>::min();

}  // namespace convene

namespace convene::detail {

/// A tensor view without its shape, which operations ignore. `Byte` is `std::byte`, const or not.
template <class Byte>
struct buffer {
  buffer(Byte* bytes, std::size_t elements, dtype element) noexcept
      : data(bytes), count(elements), type(element) {}

  template <class View>
  explicit buffer(const View& view) noexcept
      : data(static_cast<Byte*>(view.data())),
        count(view.size()),
        type(view.dtype()),
        where(view.device()) {}

  std::size_t bytes() const noexcept { return count * size_of(type); }

  /// Whether the user passed `{}`. The dtype and the device then mean nothing.
  bool omitted() const noexcept { return data == nullptr && count == 0 && type == dtype::uint8; }

  Byte* data;
  std::size_t count;
  dtype type;
  device where;
};

/// How the elements of an operation's buffers lie. A layout is null if its buffer is contiguous.
struct buffer_layouts {
  bool any() const noexcept { return in != nullptr || out != nullptr; }

  const strided_layout* in = nullptr;
  const strided_layout* out = nullptr;
  std::size_t skipped = 0;  ///< A sub-operation's buffer begins so many bytes into its view.
};

/// The arguments that most calls lack. They are kept apart, since Asio moves the others many times.
struct op_extras {
  std::vector<std::size_t> send_counts;
  std::vector<std::size_t> recv_counts;
  buffer_layouts layouts;
  std::array<std::shared_ptr<const void>, 2> owners;  ///< Those of the two views.
};

/// A copy of the arguments of one call on a communicator. Each kind uses only some of them.
struct op_args {
  op_args(op_kind what, const const_strided_view& input, const strided_view& output,
          int root_or_peer, const options& settings) noexcept
      : kind(what), peer(root_or_peer), in(input), out(output), opts(settings) {
    if (view_access::owner_of(input) || view_access::owner_of(output)) [[unlikely]]
      keep_views(input, output);
  }

  void keep_views(const const_strided_view& input, const strided_view& output) noexcept;

  op_args&& with_counts(std::span<const std::size_t> sent,
                        std::span<const std::size_t> received) && noexcept {
    try {
      extras.edit().send_counts.assign(sent.begin(), sent.end());
      extras.edit().recv_counts.assign(received.begin(), received.end());
    } catch (const std::bad_alloc&) {
      lacks_extras = true;
    }
    return std::move(*this);
  }

  op_args&& with_color(int group, int place) && noexcept {
    color = group;
    key = place;
    return std::move(*this);
  }

  op_args&& with_flag(bool vote) && noexcept {
    flag = vote;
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
  bool internal = false;      ///< The library's own: not counted, observed or offloaded.
  bool lacks_extras = false;  ///< Copying the extras ran out of memory, so the call fails.
  bool flag = false;          ///< The argument of `agree`, or whether a `recv` yields its sender.
  int peer;                   ///< The root or the other end, as a rank of the communicator.
  int color = 0;              ///< `color` and `key` are the arguments of `split`.
  int key = 0;
  buffer<const std::byte> in;
  buffer<std::byte> out;
  options opts;
  copy_on_write<op_extras> extras;
};

}  // namespace convene::detail
