#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include <convene/detail/transfer_calls.hpp>

namespace convene {

/// Names an object in a store. Send its bytes to other ranks by any means.
struct object_ref {
  std::uint64_t store = 0;   ///< The `id()` of the store's communicator.
  std::uint64_t object = 0;  ///< Never 0, and never used twice.
  std::int64_t owner = -1;   ///< The rank that put it.

  explicit operator bool() const noexcept { return object != 0; }
  friend auto operator<=>(const object_ref&, const object_ref&) = default;
};

static_assert(std::is_trivially_copyable_v<object_ref>);
static_assert(std::has_unique_object_representations_v<object_ref>);

/// Bundles that stay with the rank that put them, and that any member may pull.
///
/// All the stores that a rank makes of one communicator are the same store; for another, use a
/// lane. It keeps its communicator, and any thread may use it. Once the last handle is dropped and
/// its operations have ended, its objects are erased.
class object_store {
 public:
  /// An empty handle. Using it throws `exception` (`invalid_argument`).
  object_store() noexcept = default;

  /// It waits for nothing. Throws `exception` (`invalid_argument`) for an empty communicator.
  explicit object_store(const communicator& comm);

  explicit operator bool() const noexcept { return store_ != nullptr; }

  /// Shares `value`'s tensors, which are ready after `options::stream` or `options::after`. Leave
  /// them and that event alone until `erase`, and then `wait_unused`. Throws `exception` for a
  /// device that `send_bundle` would reject.
  object_ref put(bundle value, const options& opts = {}) const;

  /// Later gets fail; those that have begun to read it finish. Returns whether it was there. Throws
  /// `exception` (`invalid_argument`) for an object of another rank or store.
  bool erase(const object_ref& ref) const;

  /// Takes the object from its owner as `recv_bundle` would. On the owner's rank it needs no
  /// `serve` and shares the tensors, unless it has targets or an allocator. Shared tensors on a GPU
  /// are ready for `options::stream`, but perhaps not yet for the host.
  ///
  /// - **Completion** is `void(error, bundle)`. It waits for the owner to serve, by default for
  ///   `config::timeout`.
  /// - **Errors**: `invalid_argument` for an object that is unknown or erased, and `peer_lost` or
  ///   `closed` if its owner has gone.
  template <detail::completion_token<bundle> Token = asio::deferred_t>
  auto get(const object_ref& ref, intake terms, const options& opts = {},
           Token&& token = {}) const {
    return detail::initiate_transfer<bundle>(
        store_, about(ref, detail::op_kind::get, opts, std::move(terms)),
        std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token>
  auto get(const object_ref& ref, intake terms, Token&& token) const {
    return get(ref, std::move(terms), options(), std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token = asio::deferred_t>
  auto get(const object_ref& ref, const options& opts = {}, Token&& token = {}) const {
    return get(ref, intake::allocated(), opts, std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token>
  auto get(const object_ref& ref, Token&& token) const {
    return get(ref, options(), std::forward<Token>(token));
  }

  /// Answers other ranks' gets, any number at a time. Each may take `config::timeout`.
  ///
  /// - **Completion** is `void(error)`. It succeeds when the communicator is closed, and has no
  ///   default timeout.
  /// - **Errors**: whatever breaks the communicator, except for a lost rank. A get's own error
  ///   does not end it.
  /// - **Cancellation** leaves the gets that have begun to finish, and later ones to wait.
  template <detail::completion_token Token = asio::deferred_t>
  auto serve(const options& opts = {}, Token&& token = {}) const {
    return detail::initiate_transfer(store_, {detail::op_kind::serve, 0, opts},
                                     std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto serve(Token&& token) const {
    return serve(options(), std::forward<Token>(token));
  }

  /// Waits until no get is reading this rank's object. After `erase` none can begin, so its tensors
  /// may then be overwritten. It knows nothing of other objects that share them.
  ///
  /// - **Completion** is `void(error)`, with no default timeout.
  /// - **Errors**: `invalid_argument` for an object of another rank or store.
  /// - **Cancellation** ends only the wait.
  template <detail::completion_token Token = asio::deferred_t>
  auto wait_unused(const object_ref& ref, const options& opts = {}, Token&& token = {}) const {
    return detail::initiate_transfer(
        store_, about(ref, detail::op_kind::wait_unused, opts, intake::allocated()),
        std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto wait_unused(const object_ref& ref, Token&& token) const {
    return wait_unused(ref, options(), std::forward<Token>(token));
  }

 private:
  static detail::transfer_args about(const object_ref& ref, detail::op_kind kind,
                                     const options& opts, intake terms) noexcept;

  std::shared_ptr<detail::store_handle> store_;
};

}  // namespace convene
