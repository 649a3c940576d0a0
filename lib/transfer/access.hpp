#pragma once

#include <algorithm>

#include <convene/error.hpp>
#include <convene/intake.hpp>

namespace convene::detail {

/// What the library may do with manifests, bundles and intakes, and users may not.
struct bundle_access {
  using terms = intake::terms;

  static const terms& terms_of(const intake& i) noexcept { return *i.terms_; }

  /// Whether it is `intake::allocated()`.
  static bool is_plain(const intake& i) noexcept {
    return &*i.terms_ == &*intake::allocated().terms_;
  }

  /// As `intake::allocated()`, but host tensors come from `allocate`, under the engine's lock.
  static intake allocated_on_host_by(intake::allocator allocate) {
    intake made = intake::allocated();
    made.terms_.edit().on_host = std::make_shared<const intake::allocator>(std::move(allocate));
    return made;
  }

  /// Leaves `m` as it was if it gives an error.
  static error append(manifest& m, manifest::entry entry, bool on_gpu);

  /// `tensors` is at least as many as `m` has.
  static void reserve(manifest& m, std::size_t tensors);

  static std::size_t entries_bytes(const manifest& m) noexcept { return m.layout_->entries_bytes; }

  /// Whether they share one list of entries, which are then equal.
  static bool share_entries(const manifest& a, const manifest& b) noexcept {
    return &*a.layout_ == &*b.layout_;
  }

  /// Only for short manifests, since it compares them without yielding.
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

  static void set_sender(bundle& b, int sender) noexcept { b.sender_ = sender; }

  static void copy_metadata(bundle& to, const manifest& from) noexcept {
    copy_metadata(to.manifest_, from);
  }

  /// `tensors` are as `m` describes them.
  static bundle assemble(manifest m, std::vector<tensor> tensors, int sender) {
    bundle made;
    made.manifest_ = std::move(m);
    if (!tensors.empty()) made.tensors_.edit() = std::move(tensors);
    made.sender_ = sender;
    return made;
  }
};

}  // namespace convene::detail

namespace convene::transfer {

using access = detail::bundle_access;

/// A user's text for a message: quoted, escaped, and truncated if it is long.
std::string quote(std::string_view name);

/// For instance `"bias" as float32 [768]`.
std::string describe(const manifest::entry& entry);

constexpr std::string_view name_place(bool on_gpu) noexcept {
  return on_gpu ? "on a GPU" : "on the host";
}

}  // namespace convene::transfer
