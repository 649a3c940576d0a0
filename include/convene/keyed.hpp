#pragma once

// Transfers between ranks that share no order, such as two services. They are like `send_bundle`
// and `recv_bundle` in all that they do not mention.

#include <array>
#include <cstddef>
#include <string_view>
#include <utility>

#include <convene/transfer.hpp>

namespace convene {

/// A longer key is `limit_exceeded`.
inline constexpr std::size_t max_key_bytes = 256;

namespace detail {

/// A copy of a key, made without allocating. One byte too many is enough to refuse a long one.
class stored_key {
 public:
  explicit stored_key(std::string_view key) noexcept
      : size_(key.copy(bytes_.data(), bytes_.size())) {}

  std::string_view view() const noexcept { return {bytes_.data(), size_}; }

 private:
  std::array<char, max_key_bytes + 1> bytes_{};
  std::size_t size_;
};

class keyed_call : public transfer_call {
 public:
  const stored_key key;

 protected:
  keyed_call(transfer_args&& arguments, const stored_key& text) noexcept
      : transfer_call(std::move(arguments)), key(text) {}
  ~keyed_call() = default;
};

void start(comm_handle& target, keyed_call& call, const asio::cancellation_slot& slot);

template <class... Result, class Token>
auto initiate_keyed(const communicator& comm, std::string_view key, transfer_args&& args,
                    Token&& token) {
  if (!comm) throw_empty_handle(args.kind);
  return asio::async_initiate<Token, void(error, Result...)>(
      initiation<comm_handle, keyed_call, Result...>(handle_of(comm)), token, std::move(args),
      stored_key(key));
}

}  // namespace detail

/// Sends `value` to the `recv_keyed` on `peer` that has the same `key`, whenever that starts. The
/// key is any bytes, and is copied. Tags play no part; sends with one key match in order.
///
/// - **Completion** is `void(error)`, once the receiver has the bundle. It has no default timeout.
/// - **Cancellation** or a timeout before the send has heard of its receive leaves nothing on
///   either rank. A receive then goes on waiting, and a retry may use the same key. After that it
///   fails the receive too, as for `send_bundle`.
template <detail::completion_token Token = asio::deferred_t>
auto send_keyed(const communicator& comm, std::string_view key, bundle value, int peer,
                const options& opts = {}, Token&& token = {}) {
  return detail::initiate_keyed(comm, key,
                                {detail::op_kind::send_keyed, peer, opts, std::move(value)},
                                std::forward<Token>(token));
}
template <detail::completion_token Token>
auto send_keyed(const communicator& comm, std::string_view key, bundle value, int peer,
                Token&& token) {
  return send_keyed(comm, key, std::move(value), peer, options(), std::forward<Token>(token));
}

/// Receives the bundle that `peer`, or `any_rank`, sends with `key`, on those terms.
///
/// - **Completion** is `void(error, bundle)`. It has no default timeout.
/// - **Errors** are those of `recv_bundle`. The waiting sends of a rank that is lost or has left
///   are forgotten.
/// - **Cancellation** or a timeout before a send has come leaves nothing on either rank. After that
///   it fails the send too.
template <detail::completion_token<bundle> Token = asio::deferred_t>
auto recv_keyed(const communicator& comm, std::string_view key, int peer, intake terms,
                const options& opts = {}, Token&& token = {}) {
  return detail::initiate_keyed<bundle>(
      comm, key, {detail::op_kind::recv_keyed, peer, opts, {}, std::move(terms)},
      std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token>
auto recv_keyed(const communicator& comm, std::string_view key, int peer, intake terms,
                Token&& token) {
  return recv_keyed(comm, key, peer, std::move(terms), options(), std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token = asio::deferred_t>
auto recv_keyed(const communicator& comm, std::string_view key, int peer, const options& opts = {},
                Token&& token = {}) {
  return recv_keyed(comm, key, peer, intake::allocated(), opts, std::forward<Token>(token));
}
template <detail::completion_token<bundle> Token>
auto recv_keyed(const communicator& comm, std::string_view key, int peer, Token&& token) {
  return recv_keyed(comm, key, peer, options(), std::forward<Token>(token));
}

}  // namespace convene
