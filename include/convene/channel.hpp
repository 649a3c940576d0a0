#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <convene/detail/transfer_calls.hpp>

namespace convene {

/// The writer's settings. A reader's are ignored.
struct channel_options {
  static constexpr std::size_t max_capacity = 4096;

  /// How many values the writer may be ahead of its slowest reader.
  std::size_t capacity = 16;

  /// The first value fixes the names, dtypes, shapes and kind of device, which then do not travel
  /// again. Metadata may still vary.
  bool static_shape = false;
};

/// A stream of bundles from one rank to some others, each of which reads every value once, in
/// order. Copies are the same end, and any thread may use them. A channel keeps its communicator.
/// Once the last copy is dropped and its operations have ended, it closes.
class channel {
 public:
  /// An empty handle. Starting an operation on it throws `exception` (`invalid_argument`).
  channel() noexcept = default;

  /// The writer and each reader make it with the same arguments, and wait for nothing. Other ranks
  /// may, to no effect. The k-th channels with one id and writer match; ids are apart from tags and
  /// lanes. The writer may be among the readers. A reader that it does not list receives nothing.
  ///
  /// Throws `exception` (`invalid_argument`) for no readers, a rank that is repeated or does not
  /// exist, or a capacity that is not from 1 to `max_capacity`.
  channel(const communicator& comm, std::uint64_t id, int writer, std::vector<int> readers,
          const channel_options& settings = {});

  explicit operator bool() const noexcept { return end_ != nullptr; }

  /// Waits its turn and for room, and then gives `value` to every reader.
  ///
  /// - **Completion** is `void(error)`, with no default timeout. As with `send`, a small value is
  ///   copied to the links and need not wait to be read: docs/transfers.md has the limits. Any
  ///   other is never copied, so its write ends when the other ranks have read it. Progress is that
  ///   of the highest of those ranks.
  /// - **Buffers**: a reader on this rank gets the tensors themselves, so leave them alone, and
  ///   keep `options::after` until it has.
  /// - **Errors**: `mismatch` if a static shape has changed, which sends nothing. `closed` or
  ///   `peer_lost` once any reader has gone, which ends the channel. A reader that rejects a large
  ///   value fails its write, after the others have read it.
  /// - **Cancellation** or a timeout keeps the value from all readers if none has begun on it; one
  ///   on this rank begins at once. Otherwise those that lack it get the error in its place. A
  ///   small value that is waiting for its link cannot be stopped, so its write then succeeds. So
  ///   does that of a large one that all its readers have within 50 ms.
  template <detail::completion_token Token = asio::deferred_t>
  auto write(bundle value, const options& opts = {}, Token&& token = {}) const {
    return detail::initiate_transfer(end_, {detail::op_kind::write, 0, opts, std::move(value)},
                                     std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto write(bundle value, Token&& token) const {
    return write(std::move(value), options(), std::forward<Token>(token));
  }

  /// Waits its turn and for the next value, and takes that as `recv_bundle` would. On the writer's
  /// rank it shares the tensors, and copies them only for targets or an allocator. Shared tensors
  /// on a GPU are ready for `options::stream`, but perhaps not yet for the host.
  ///
  /// - **Completion** is `void(error, bundle)`, with no default timeout. With a timeout of 0 it
  ///   does not wait for a value, but takes all of one that is there.
  /// - **Errors**: `closed` or `peer_lost` after the last value that was written, and `mismatch` if
  ///   the writer's list of readers differs.
  /// - **Cancellation**, a timeout or a rejection never loses a value whose write succeeds. That is
  ///   left for the next read, unless it is a large one that this read has begun on. Then its
  ///   write fails too.
  template <detail::completion_token<bundle> Token = asio::deferred_t>
  auto read(intake terms, const options& opts = {}, Token&& token = {}) const {
    return detail::initiate_transfer<bundle>(
        end_, {detail::op_kind::read, 0, opts, {}, std::move(terms)}, std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token>
  auto read(intake terms, Token&& token) const {
    return read(std::move(terms), options(), std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token = asio::deferred_t>
  auto read(const options& opts = {}, Token&& token = {}) const {
    return read(intake::allocated(), opts, std::forward<Token>(token));
  }
  template <detail::completion_token<bundle> Token>
  auto read(Token&& token) const {
    return read(options(), std::forward<Token>(token));
  }

  /// Fails this rank's pending and later operations with `closed`, and wakes the other end, which
  /// fails likewise. Readers still get the values whose writes had completed, unless they close;
  /// on the writer's rank only the writing stops.
  /// It waits for nothing, and may be repeated.
  void close() const;

 private:
  std::shared_ptr<detail::channel_handle> end_;
};

}  // namespace convene
