#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <convene/bundle.hpp>

namespace convene {

/// What a receiver takes of a bundle, and where it puts it: `intake::into(weights).only("head")`.
/// It does not change, and is cheap to copy.
///
/// It is checked against the manifest before any element moves. If that fails, so does the
/// transfer, on both sides: with `mismatch` if a name, dtype, shape or kind of device differs, and
/// with `limit_exceeded` past a cap. A channel's small value is left for the next read instead.
class intake {
 public:
  using allocator = std::function<tensor(const manifest::entry&)>;

  /// Unless there are targets.
  static constexpr std::size_t default_max_bytes = std::size_t{64} << 30;

  /// The library allocates each tensor: on the host, or on this rank's GPU in the order of
  /// `options::stream`. This is what a receiver does when it is given no intake.
  static intake allocated() noexcept { return intake(nullptr); }

  /// `allocate` is called for each tensor that is taken, in order, on the communicator's executor.
  /// It returns a tensor with that dtype and shape, which overlaps no other and is ready after the
  /// work on `options::stream`. Another is `mismatch`; throwing is as for `options::progress`.
  static intake allocated_by(allocator allocate);

  /// Each tensor goes into the target with its name. Without `only`, every tensor needs a target
  /// and every target a tensor. Several names may have the very same tensor, as tied weights do;
  /// the sender's must then be equal too. Throws `exception` (`invalid_argument`) for any other
  /// overlap, also within one target, and for a target that is read-only.
  static intake into(bundle targets);

  /// Takes just these, each of which must be offered. The others do not move.
  [[nodiscard]] intake only(std::vector<std::string> names) const;
  template <std::convertible_to<std::string>... Names>
  [[nodiscard]] intake only(const Names&... names) const {
    return only(std::vector<std::string>{std::string(names)...});
  }

  /// A cap on the elements of the tensors that are taken.
  [[nodiscard]] intake max_bytes(std::size_t cap) const;

  /// A cap on the manifest with its metadata, which is then rejected before it is received.
  [[nodiscard]] intake max_manifest_bytes(std::size_t cap) const;

 private:
  friend struct detail::bundle_access;

  struct terms {
    std::shared_ptr<const allocator> allocate;
    std::shared_ptr<const allocator> on_host;  // Internal, so its tensors need no checking.
    std::optional<bundle> targets;
    std::optional<std::vector<std::string>> names;
    std::optional<std::size_t> max_bytes;
    std::optional<std::size_t> max_manifest_bytes;
  };

  // `intake` has no default constructor, so that `{}` in a call means the options.
  explicit intake(std::nullptr_t) noexcept {}

  detail::copy_on_write<terms> terms_;
};

}  // namespace convene
