#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <convene/detail/copy_on_write.hpp>
#include <convene/detail/transfer_calls.hpp>
#include <convene/strided_view.hpp>

namespace convene {
namespace detail {

/// One box of a tensor that is divided among ranks.
struct shard {
  std::string name;
  const_strided_view local;
  bool is_read_only = false;
  shape global;
  shape offset;
};

}  // namespace detail

/// The boxes that one rank holds, or wants, of some named tensors. It is cheap to copy.
class shards {
 public:
  /// Adds `local` as the box that begins at `offset` in the tensor `name`, whose whole shape is
  /// `global`. A name may have several boxes. `local` is a tensor or a view, kept as by
  /// `bundle::add`.
  ///
  /// Throws `exception`, and changes nothing: `invalid_argument` for a box that is not within
  /// `global`, a null pointer, or another kind of device than the first box's, and `limit_exceeded`
  /// past `manifest::max_name_bytes` or `manifest::max_tensors` boxes.
  template <detail::view_source Local>
  shards& add(std::string name, Local&& local, const shape& global, const shape& offset) {
    return add({std::move(name), detail::whole_view(std::forward<Local>(local)),
                std::same_as<detail::view_type<Local>, const_strided_view>, global, offset});
  }

  /// Adds the whole of a tensor.
  template <detail::view_source Local>
  shards& add(std::string name, Local&& whole) {
    const auto view = detail::whole_view(std::forward<Local>(whole));
    return add(std::move(name), view, view.shape(), origin_of(view.shape()));
  }

  /// The number of boxes.
  std::size_t size() const noexcept { return boxes_->size(); }
  bool empty() const noexcept { return size() == 0; }
  /// The bytes of all their elements.
  std::size_t size_bytes() const noexcept { return bytes_; }

 private:
  friend struct detail::bundle_access;

  shards& add(detail::shard box);
  static shape origin_of(const shape& extents);

  detail::copy_on_write<std::vector<detail::shard>> boxes_;
  std::size_t bytes_ = 0;
};

namespace detail {

class reshard_call : public comm_call {
 public:
  std::size_t bytes() const noexcept override {
    return std::max(have.size_bytes(), want.size_bytes());
  }

  const shards have;
  const shards want;

 protected:
  reshard_call(shards&& held, shards&& wanted, const options& opts) noexcept
      : comm_call(op_args(op_kind::reshard, {}, {}, 0, opts)),
        have(std::move(held)),
        want(std::move(wanted)) {}
  ~reshard_call() = default;
};

void start(comm_handle& target, reshard_call& call, const asio::cancellation_slot& slot);

}  // namespace detail

/// A collective that fills every box of `want` from the boxes that the ranks `have`. Either may be
/// empty on a rank. Each wanted element moves once: from this rank's own boxes if they have it, and
/// otherwise from one of the ranks that do. Ranks that have the same box share the load, and are
/// trusted to have the same values.
///
/// - **Completion** is `void(error)`, once this rank's boxes are filled and it has sent its part.
/// - **Buffers** belong to the operation until then. A wanted box may overlap no other box in
///   memory, unless it is the very same view: as tied weights are, or a box that this rank both has
///   and wants. After an error the wanted boxes are unspecified.
/// - **Errors** are found before any box is written, reach every rank, name the tensor, and leave
///   the communicator usable: `mismatch` for elements that nobody has, or for dtypes, global shapes
///   or kinds of device that differ, and `invalid_argument` for a wanted box that is read-only or
///   overlaps. The other errors, and **cancellation**, are those of any collective.
template <detail::completion_token Token = asio::deferred_t>
auto reshard(const communicator& comm, shards have, shards want, const options& opts = {},
             Token&& token = {}) {
  if (!comm) detail::throw_empty_handle(detail::op_kind::reshard);
  using initiation = detail::initiation<detail::comm_handle, detail::reshard_call>;
  return asio::async_initiate<Token, void(error)>(initiation(detail::handle_of(comm)), token,
                                                  std::move(have), std::move(want), opts);
}

template <detail::completion_token Token>
auto reshard(const communicator& comm, shards have, shards want, Token&& token) {
  return reshard(comm, std::move(have), std::move(want), options(), std::forward<Token>(token));
}

}  // namespace convene
