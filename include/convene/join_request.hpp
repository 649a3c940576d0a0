#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <convene/detail/join_calls.hpp>

namespace convene {

/// A group, or a lone process, that has called `join` and waits for an answer. It comes from
/// `acceptor::accept`, and can be moved but not copied. Dropping it declines it.
///
/// Like a socket, it must not outlive its acceptor's execution context, or be used by two threads
/// at once. It may outlive the acceptor.
class join_request {
 public:
  /// A longer note fails its `join` with `limit_exceeded`.
  static constexpr std::size_t max_note_bytes = 4096;

  /// An empty request, which the members other than the root pass to `communicator::admit`.
  join_request() noexcept = default;
  join_request(join_request&&) noexcept = default;
  join_request& operator=(join_request&&) noexcept = default;
  ~join_request() = default;

  /// Whether it is a request that has not been answered.
  explicit operator bool() const noexcept { return open_ != nullptr; }

  /// How many ranks ask to join. It and `note` stay valid after `decline` or `admit`.
  int size() const noexcept { return size_; }

  /// The bytes that the caller's rank 0 has passed to `join`.
  const std::string& note() const noexcept { return note_; }

  /// Fails the `join` with `cancelled`, and with `reason` in its message. It waits for nothing, and
  /// does nothing to a request that has been answered.
  void decline(std::string_view reason = {}) const;

  /// `communicator::admit` for a process on its own, which becomes rank 0 of the new world, with
  /// the acceptor's executor and `config`. Throws `exception` (`invalid_argument`) if the request
  /// is empty or has been answered.
  template <detail::completion_token<communicator> Token = asio::deferred_t>
  auto admit(const options& opts = {}, Token&& token = {}) const {
    std::shared_ptr<detail::comm_handle> alone = detail::lone_process(open_.get());
    return detail::initiate_join(std::move(alone), detail::admit_args(std::move(open_), 0, opts),
                                 std::forward<Token>(token));
  }
  template <detail::completion_token<communicator> Token>
  auto admit(Token&& token) const {
    return admit(options(), std::forward<Token>(token));
  }

 private:
  friend class communicator;
  friend class detail::open_request;

  mutable std::shared_ptr<detail::open_request> open_;
  int size_ = 0;
  std::string note_;
};

}  // namespace convene
