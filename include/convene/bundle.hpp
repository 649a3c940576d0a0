#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <convene/detail/buffer_list.hpp>
#include <convene/detail/copy_on_write.hpp>
#include <convene/manifest.hpp>
#include <convene/strided_view.hpp>
#include <convene/tensor.hpp>

namespace convene {

/// Named tensors in order, of any dtypes and shapes but on one kind of device, and some bytes of
/// your own. Copying is cheap. A copy shares the tensors' memory, but not what is added later.
class bundle {
 public:
  /// Throws `exception`, and leaves the bundle as it was: `invalid_argument` for a name that is
  /// taken, a tensor with no memory, or one on another kind of device than the first, and
  /// `limit_exceeded` past one of `manifest`'s limits.
  bundle& add(std::string name, tensor value);

  /// The same for a view, which may be strided or read-only, or a range of numbers. It is one entry
  /// of the manifest, with the view's shape. If the view keeps no tensor alive, the memory is
  /// borrowed, and must outlive every use of the bundle, by a reader on this rank too.
  template <std::convertible_to<const_strided_view> View>
    requires(!std::convertible_to<View, tensor>)
  bundle& add(std::string name, View&& value) {
    return add(std::move(name), std::forward<View>(value),
               !std::convertible_to<View, strided_view>);
  }

  /// Any bytes, which arrive with the manifest. Throws `exception` (`limit_exceeded`) past
  /// `manifest::max_metadata_bytes`.
  bundle& set_metadata(std::string bytes);
  std::string_view metadata() const noexcept { return manifest_.metadata(); }

  /// The number of tensors.
  std::size_t size() const noexcept { return buffers_->size(); }
  bool empty() const noexcept { return size() == 0; }

  /// The bytes of all their elements.
  std::size_t size_bytes() const noexcept { return manifest_.size_bytes(); }

  /// These throw `exception` (`invalid_argument`) if there is no such tensor. So do `at` and
  /// `tensors` for one that is strided or read-only, which only `view` can give.
  const tensor& at(std::size_t index) const;
  const tensor& at(std::string_view name) const;
  const_strided_view view(std::size_t index) const;
  const_strided_view view(std::string_view name) const;
  const std::string& name(std::size_t index) const { return manifest_.at(index).name; }

  bool contains(std::string_view name) const noexcept { return manifest_.find(name).has_value(); }

  std::span<const tensor> tensors() const {
    if (!buffers_->is_plain()) throw_not_plain();
    return buffers_->tensors();
  }
  const convene::manifest& manifest() const noexcept { return manifest_; }

  /// The rank that it was received from, or -1.
  int sender() const noexcept { return sender_; }

 private:
  friend struct detail::bundle_access;

  bundle& add(std::string name, const const_strided_view& value, bool is_read_only);
  [[noreturn]] void throw_not_plain() const;

  convene::manifest manifest_;
  detail::copy_on_write<detail::buffer_list> buffers_;
  int sender_ = -1;
};

}  // namespace convene
