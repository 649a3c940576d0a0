#pragma once

#include <algorithm>

#include <convene/error.hpp>
#include <convene/intake.hpp>

#include "tensor/buffer_cursor.hpp"

namespace convene::detail {

/// The library's access to the private state of manifests, bundles, intakes and shards.
struct bundle_access {
  using terms = intake::terms;

  static const terms& terms_of(const intake& i) noexcept { return *i.terms_; }

  /// Whether `i` is `intake::allocated()`, with no names, caps, targets or allocator.
  static bool is_plain(const intake& i) noexcept {
    return &*i.terms_ == &*intake::allocated().terms_;
  }

  /// As `intake::allocated()`, but calls `allocate` for host tensors, under the engine's lock.
  static intake allocated_on_host_by(intake::allocator allocate) {
    intake made = intake::allocated();
    made.terms_.edit().on_host = std::make_shared<const intake::allocator>(std::move(allocate));
    return made;
  }

  /// Returns an error, leaving `m` unchanged, if `entry` exceeds a limit or conflicts with another.
  static error append(manifest& m, manifest::entry entry, bool on_gpu);

  /// Makes room for `tensors` entries in all, which must be at least `m.size()`.
  static void reserve(manifest& m, std::size_t tensors);

  static std::size_t entries_bytes(const manifest& m) noexcept { return m.layout_->entries_bytes; }

  /// Whether `a` and `b` point to the same list of entries: a cheap proof that those are equal.
  static bool share_entries(const manifest& a, const manifest& b) noexcept {
    return &*a.layout_ == &*b.layout_;
  }

  /// Use this only for short manifests, since it compares every entry without yielding.
  static bool have_equal_entries(const manifest& a, const manifest& b) noexcept {
    return share_entries(a, b) || (a.on_gpu() == b.on_gpu() && std::ranges::equal(a, b));
  }

  static void set_metadata(manifest& m, std::shared_ptr<const char> bytes,
                           std::size_t size) noexcept {
    m.metadata_ = std::move(bytes);
    m.metadata_bytes_ = size;
  }

  static void copy_metadata(manifest& to, const manifest& from) noexcept {
    set_metadata(to, from.metadata_, from.metadata_bytes_);
  }

  static const buffer_list& buffers_of(const bundle& b) noexcept { return *b.buffers_; }

  /// A template only so that this header need not include that of `shards`.
  template <class Shards>
  static const auto& boxes_of(const Shards& s) noexcept {
    return *s.boxes_;
  }

  static void set_sender(bundle& b, int sender) noexcept { b.sender_ = sender; }

  static void copy_metadata(bundle& to, const manifest& from) noexcept {
    copy_metadata(to.manifest_, from);
  }

  /// Makes a bundle without any check: `tensors` must match the entries of `m`.
  static bundle assemble(manifest m, buffer_list tensors, int sender) {
    bundle made;
    made.manifest_ = std::move(m);
    if (!tensors.empty()) made.buffers_.edit() = std::move(tensors);
    made.sender_ = sender;
    return made;
  }
};

}  // namespace convene::detail

namespace convene::transfer {

using access = detail::bundle_access;

inline kernels::buffer_cursor cursor_at(const detail::buffer_list& list,
                                        std::size_t index) noexcept {
  return {list[index].data(), list.layout(index), list[index].size_bytes()};
}

/// Quotes and escapes a user's text for an error message, and truncates it if it is long.
std::string quote(std::string_view name);

/// For instance `"bias" as float32 [768]`.
std::string describe(const manifest::entry& entry);

constexpr std::string_view name_place(bool on_gpu) noexcept {
  return on_gpu ? "on a GPU" : "on the host";
}

}  // namespace convene::transfer
