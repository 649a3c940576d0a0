#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include <convene/strided_view.hpp>
#include <convene/tensor.hpp>

namespace convene::detail {

/// The memory of a bundle's entries. An entry is *plain* if it is contiguous and writable.
class buffer_list {
 public:
  buffer_list() noexcept = default;
  explicit buffer_list(std::vector<tensor> plain) noexcept : tensors_(std::move(plain)) {}

  std::size_t size() const noexcept { return tensors_.size(); }
  bool empty() const noexcept { return tensors_.empty(); }

  /// A tensor for each entry. That of a strided one has only the address of its first element.
  std::span<const tensor> tensors() const noexcept { return tensors_; }
  const tensor& operator[](std::size_t index) const noexcept { return tensors_[index]; }

  bool is_plain() const noexcept { return forms_.empty(); }
  bool is_read_only(std::size_t index) const noexcept {
    return index < forms_.size() && forms_[index].is_read_only;
  }
  /// Null for a contiguous entry.
  const strided_layout* layout(std::size_t index) const noexcept {
    return index < forms_.size() ? forms_[index].layout : nullptr;
  }

  /// It is writable only in name if the entry `is_read_only`.
  strided_view view(std::size_t index) const noexcept {
    return view_access::assemble(tensors_[index], layout(index),
                                 view_access::owner_of(tensors_[index]));
  }

  void reserve(std::size_t entries) { tensors_.reserve(entries); }

  // If these throw, the list is as it was.
  void push_back(tensor plain) { tensors_.push_back(std::move(plain)); }
  void push_back(const const_strided_view& view, bool is_read_only);
  void push_back(const buffer_list& other, std::size_t index) {
    if (index >= other.forms_.size()) return push_back(other[index]);
    push_back(other.view(index), other.is_read_only(index));
  }

  void pop_back() noexcept;

 private:
  struct form {
    const strided_layout* layout = nullptr;  // The entry's tensor keeps it alive.
    bool is_read_only = false;
  };

  std::vector<tensor> tensors_;
  std::vector<form> forms_;  // For the entries up to the last that is not plain.
};

}  // namespace convene::detail
