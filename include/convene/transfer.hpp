#pragma once

// Moving bundles. These operations, and those of channels, the object store and the allocating
// collectives, are like a communicator's in all that they do not mention: their completion, their
// buffers, which are the tensors' elements, their cancellation, and their GPU streams.

#include <memory>
#include <string>
#include <utility>

#include <convene/detail/transfer_calls.hpp>

namespace convene {

/// Offers `value` to `peer`, which may be this rank, and sends what that accepts. Bundles match in
/// the order in which they are started, per peer and `options::tag`, and never a plain receive.
///
/// - **Completion** is `void(error)`. Success means that the receiver has all that it accepted, so
///   a send waits for its receive. It has no default timeout.
/// - **Errors** of the receiver are the sender's too, and a declined offer is `cancelled`. A bad
///   peer or device is found before the offer is made. None affects another transfer.
/// - **Cancellation** fails the receive that matches it. If all the data has left by then, the send
///   first waits up to 50 ms for the receiver, and succeeds if that has.
template <detail::completion_token Token = asio::deferred_t>
auto send_bundle(const communicator& comm, bundle value, int peer, const options& opts = {},
                 Token&& token = {}) {
  return detail::initiate_transfer(detail::handle_of(comm),
                                   {detail::op_kind::send_bundle, peer, opts, std::move(value)},
                                   std::forward<Token>(token));
}
template <detail::completion_token Token>
auto send_bundle(const communicator& comm, bundle value, int peer, Token&& token) {
  return send_bundle(comm, std::move(value), peer, options(), std::forward<Token>(token));
}

/// Accepts the next bundle from `peer`, or from `any_rank`, on those terms.
///
/// - **Completion** is `void(error, bundle)`, with the tensors that were taken, in the sender's
///   order, and its metadata. After an error the bundle is empty, and targets may be partly
///   written. It has no default timeout.
/// - **Errors** are the intake's, and the sender's. From `any_rank`, a rank that is lost or has
///   left is an error only if it had made an offer, or was the last of the others and no send from
///   this rank to itself is waiting. A bad peer, or targets that are not on this rank's GPU, fail
///   at once and leave the offer.
/// - **Cancellation** fails the send too, once it has matched. Before that it leaves the offer for
///   the next receive.
template <detail::completion_token<bundle> Token = asio::deferred_t>
auto recv_bundle(const communicator& comm, int peer, intake terms, const options& opts = {},
                 Token&& token = {}) {
  return detail::initiate_transfer<bundle>(
      detail::handle_of(comm), {detail::op_kind::recv_bundle, peer, opts, {}, std::move(terms)},
      std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token>
auto recv_bundle(const communicator& comm, int peer, intake terms, Token&& token) {
  return recv_bundle(comm, peer, std::move(terms), options(), std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token = asio::deferred_t>
auto recv_bundle(const communicator& comm, int peer, const options& opts = {}, Token&& token = {}) {
  return recv_bundle(comm, peer, intake::allocated(), opts, std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token>
auto recv_bundle(const communicator& comm, int peer, Token&& token) {
  return recv_bundle(comm, peer, options(), std::forward<Token>(token));
}

/// A bundle that its sender is waiting to send. Copies are the same offer, which is answered once.
/// Dropping the last declines it. Closing the communicator fails the send with `closed`.
class offer {
 public:
  /// An empty handle. Accepting it throws `exception` (`invalid_argument`).
  offer() noexcept = default;

  explicit operator bool() const noexcept { return state_ != nullptr; }

  const convene::manifest& manifest() const noexcept { return manifest_; }

  /// The rank that made it; -1 for an empty handle.
  int sender() const noexcept { return sender_; }

  /// The rest of `recv_bundle`. An offer that has been answered gives `invalid_argument`.
  template <detail::completion_token<bundle> Token = asio::deferred_t>
  auto accept(intake terms, const options& opts = {}, Token&& token = {}) const {
    return detail::initiate_transfer<bundle>(
        state_, {detail::op_kind::accept, sender_, opts, {}, std::move(terms)},
        std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token>
  auto accept(intake terms, Token&& token) const {
    return accept(std::move(terms), options(), std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token = asio::deferred_t>
  auto accept(const options& opts = {}, Token&& token = {}) const {
    return accept(intake::allocated(), opts, std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token>
  auto accept(Token&& token) const {
    return accept(options(), std::forward<Token>(token));
  }

  /// Fails the send with `cancelled`, and with `reason` in its message. It waits for nothing, and
  /// does nothing to an offer that has been answered.
  void decline(std::string reason = {}) const;

 private:
  friend class detail::open_offer;

  std::shared_ptr<detail::open_offer> state_;
  convene::manifest manifest_;
  int sender_ = -1;
};

/// The first half of `recv_bundle`: it receives only the manifest, so of `cap` only
/// `max_manifest_bytes` matters. **Completion** is `void(error, offer)`.
template <detail::completion_token<offer> Token = asio::deferred_t>
auto recv_offer(const communicator& comm, int peer, intake cap, const options& opts = {},
                Token&& token = {}) {
  return detail::initiate_transfer<offer>(
      detail::handle_of(comm), {detail::op_kind::recv_offer, peer, opts, {}, std::move(cap)},
      std::forward<Token>(token));
}
template <detail::completion_token<offer> Token>
auto recv_offer(const communicator& comm, int peer, intake cap, Token&& token) {
  return recv_offer(comm, peer, std::move(cap), options(), std::forward<Token>(token));
}
template <detail::completion_token<offer> Token = asio::deferred_t>
auto recv_offer(const communicator& comm, int peer, const options& opts = {}, Token&& token = {}) {
  return recv_offer(comm, peer, intake::allocated(), opts, std::forward<Token>(token));
}
template <detail::completion_token<offer> Token>
auto recv_offer(const communicator& comm, int peer, Token&& token) {
  return recv_offer(comm, peer, options(), std::forward<Token>(token));
}

/// A collective that gives the root's `value` to every other rank, on that rank's terms. Only the
/// root's `value` and the others' `terms` are looked at. It takes one place in the order.
///
/// - **Completion** is `void(error, bundle)`; the root gets its own.
/// - **Errors** of any rank's intake fail it on all, before any element moves. Tensors that a rank
///   leaves out with `intake::only` still reach it, in memory that the library allocates, and
///   count against `max_bytes`.
template <detail::completion_token<bundle> Token = asio::deferred_t>
auto broadcast_bundle(const communicator& comm, bundle value, int root, intake terms,
                      const options& opts = {}, Token&& token = {}) {
  return detail::initiate_transfer<bundle>(
      detail::handle_of(comm),
      {detail::op_kind::broadcast_bundle, root, opts, std::move(value), std::move(terms)},
      std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token>
auto broadcast_bundle(const communicator& comm, bundle value, int root, intake terms,
                      Token&& token) {
  return broadcast_bundle(comm, std::move(value), root, std::move(terms), options(),
                          std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token = asio::deferred_t>
auto broadcast_bundle(const communicator& comm, bundle value, int root, const options& opts = {},
                      Token&& token = {}) {
  return broadcast_bundle(comm, std::move(value), root, intake::allocated(), opts,
                          std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token>
auto broadcast_bundle(const communicator& comm, bundle value, int root, Token&& token) {
  return broadcast_bundle(comm, std::move(value), root, options(), std::forward<Token>(token));
}

}  // namespace convene
