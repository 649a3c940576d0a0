#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <convene/detail/copy_on_write.hpp>
#include <convene/dtype.hpp>
#include <convene/shape.hpp>

namespace convene {

namespace detail {
struct bundle_access;
}

/// All about a bundle but its elements. It does not change, and is cheap to copy.
class manifest {
 public:
  static constexpr std::size_t max_tensors = 1'000'000;
  static constexpr std::size_t max_name_bytes = 4096;
  /// Of the entries as they travel: each takes its name, 4 bytes, and 8 for each dimension.
  static constexpr std::size_t max_entries_bytes = std::size_t{64} << 20;
  static constexpr std::size_t max_metadata_bytes = std::size_t{64} << 20;
  static constexpr std::size_t max_data_bytes = std::size_t{1} << 62;

  struct entry {
    std::string name;
    convene::dtype dtype{};
    convene::shape shape;

    std::size_t size_bytes() const noexcept { return shape.elements() * size_of(dtype); }

    friend bool operator==(const entry&, const entry&) = default;
  };

  /// The number of tensors.
  std::size_t size() const noexcept { return layout_->entries.size(); }
  bool empty() const noexcept { return size() == 0; }

  /// The bytes of all their elements.
  std::size_t size_bytes() const noexcept { return layout_->data_bytes; }

  /// Whether the sender's tensors are on a GPU. Those of an empty bundle are not.
  bool on_gpu() const noexcept { return layout_->on_gpu; }

  /// The sender's own bytes.
  std::string_view metadata() const noexcept {
    return {metadata_.get(), metadata_ ? metadata_bytes_ : 0};
  }

  const entry* begin() const noexcept { return layout_->entries.data(); }
  const entry* end() const noexcept { return begin() + size(); }

  /// These throw `exception` (`invalid_argument`) if there is no such tensor.
  const entry& at(std::size_t index) const;
  const entry& at(std::string_view name) const;

  /// The index of the tensor with that name.
  std::optional<std::size_t> find(std::string_view name) const noexcept;

 private:
  friend struct detail::bundle_access;

  struct layout {
    std::vector<entry> entries;
    // Indices into `entries`: a hash table with open addressing, so that it is freed in one go.
    std::vector<std::uint32_t> by_name;
    std::size_t entries_bytes = 0;  // The size of `entries` when encoded.
    std::size_t data_bytes = 0;
    bool on_gpu = false;
  };

  detail::copy_on_write<layout> layout_;
  std::shared_ptr<const char> metadata_;
  std::size_t metadata_bytes_ = 0;
};

}  // namespace convene
