#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <asio/any_io_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/deferred.hpp>

#include <convene/detail/comm_call.hpp>
#include <convene/error.hpp>
#include <convene/join_request.hpp>
#include <convene/observer.hpp>
#include <convene/options.hpp>
#include <convene/strided_view.hpp>
#include <convene/tensor.hpp>
#include <convene/tensor_view.hpp>

namespace convene {

/// One rank's handle to a group, from `connect`, `local_world`, `lane`, `split`, `shrink`, `admit`
/// or `join`. Copies refer to the same rank. Once the last is dropped and its operations have
/// ended, the rank leaves as by `close`, except that the lanes that it holds go on.
///
/// Every operation below is an Asio operation, `f(args..., options = {}, token = asio::deferred)`
/// or `f(args..., token)`, and any thread may start it. Unless it says otherwise:
///
/// - **Completion** is `void(error)`, exactly once, on the handler's executor, and never inside the
///   initiating call. Collectives match in the order in which each rank initiates them, and may
///   complete in any order. With `deferred`, initiation is the `co_await`.
/// - **Buffers** belong to the operation until it completes; everything else is copied by the call.
///   They may be contiguous or strided. Only their dtype and size matter, not
///   their shape or alignment. An input is not changed unless
///   it is also the output ("in place"); any other overlap is rejected. After an error, outputs are
///   unspecified.
/// - **Errors** that end one collective, on every rank that has not finished it, are `cancelled`,
///   `timed_out`, `backend_failure`, `unsupported` for a reduction that the dtype lacks, a device
///   tensor with no `config::cuda_device`, or whatever the backend lacks, and `invalid_argument`
///   for a wrong size, dtype, root, peer or overlap, found before any buffer is written. Those that
///   also fail later operations are `mismatch` if ranks differ in a collective, `aborted`,
///   `limit_exceeded` if a rank is too far ahead of another, and `peer_lost` or `closed` if it
///   needs a rank that has died or left.
/// - **Cancellation** of type `terminal` or `partial` ends it promptly, whatever other ranks do.
///   A backend that relies on order limits this: see `backend::matches_by_id`.
/// - **Device tensors** go through NCCL, which is such a backend. The operation comes after
///   `options::stream`, and completes when it has finished on every participant's GPU. Memory that
///   is not on this rank's GPU, a capturing stream and misaligned elements in a reduction are
///   `invalid_argument`. After an error it completes only once this rank's GPU has let go.
class communicator {
 public:
  using executor_type = asio::any_io_executor;

  /// An empty handle. Starting an operation on it throws `exception` (`invalid_argument`).
  communicator() noexcept = default;

  /// Whether the handle refers to a group.
  explicit operator bool() const noexcept { return group_ != nullptr; }

  /// This rank, from 0; -1 for an empty handle.
  int rank() const noexcept;

  /// The number of ranks; 0 for an empty handle.
  int size() const noexcept;

  /// The same on all members, and different for every other world, group and lane, except that a
  /// lane which is opened again has the id that it had before. It is 64 bits that look random; 0
  /// for an empty handle.
  std::uint64_t id() const noexcept;

  /// A number for fencing writes to outside stores, the same on all members. It is 0 after
  /// `connect`. The result of a `shrink`, an `admit` or a `join` has one more than the greatest
  /// among the groups that it comes from. A lane or a split has its parent's.
  std::uint64_t epoch() const noexcept;

  /// For each rank, the rank that it has in the world that this comes from.
  std::vector<int> members() const;

  /// The rank here of that rank of the world. Throws `exception` (`invalid_argument`) for one that
  /// is not a member.
  int rank_of(int member) const;

  /// What moves data between this rank and `peer`: "shm", "tcp", "tls", "local" within a
  /// `local_world` and to this rank itself, or else the backend's name. Device tensors go by NCCL,
  /// whatever it says. Throws `exception` (`invalid_argument`) if there is no such rank.
  std::string transport(int peer) const;

  /// This rank's GPU, from `config::cuda_device`; nothing without one, or for an empty handle.
  std::optional<int> cuda_device() const noexcept;

  /// The executor on which operations make progress.
  executor_type get_executor() const noexcept;

  // The next three tell of this rank in its whole world, whichever of its communicators is asked,
  // and also after `close`. Any thread may call them. An empty handle gives zeros or nothing.

  /// They are always kept, and reading them waits for nothing.
  convene::counters counters() const noexcept;

  /// The `most` oldest operations that have not ended, oldest first, with their ages and the ranks
  /// that they wait for. It needs no setting, and works while the loop is stuck in a handler of
  /// yours. It waits for another thread's time slice to end, so a `backend` must not call it.
  /// Unless something observes operations, an age counts from the loop's next turn, or this call.
  std::vector<operation_record> pending_operations(std::size_t most = 1000) const;

  /// The last `config::flight_recorder` operations to end, in that order.
  std::vector<operation_record> recent_operations() const;

  /// Zeroed host memory, aligned to 64 bytes, that ranks on this host read in place, unless it is
  /// both the input and the output of a reduction. It serves any communicator of this world, and
  /// may outlive them. It is not a collective, and waits for nothing.
  ///
  /// It is ordinary memory if it is under 16 KiB, if this rank shares memory with no other, or
  /// past 16,384 such tensors. Otherwise a forked child gets no copy of its own: it shares the
  /// memory, which lasts until both have let go of it.
  /// Allocating and freeing take system calls, so keep the tensor. It throws as `tensor` does.
  [[nodiscard]] tensor allocate(dtype type, const shape& extents) const;

  /// Reduces `in` across the ranks, element by element, into every rank's `out`.
  /// `in` and `out` have the same size. In place: they are the same memory.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_reduce(const const_strided_view& in, const strided_view& out, const options& opts = {},
                  Token&& token = {}) const {
    return initiate(detail::op_args(kind::all_reduce, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_reduce(const const_strided_view& in, const strided_view& out, Token&& token) const {
    return all_reduce(in, out, options(), std::forward<Token>(token));
  }

  /// Reduces `in` across the ranks into the root's `out`, which has the same size. Other ranks'
  /// `out` is left alone and may be `{}`. In place: they are the same memory.
  template <detail::completion_token Token = asio::deferred_t>
  auto reduce(const const_strided_view& in, const strided_view& out, int root,
              const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::op_args(kind::reduce, in, out, root, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto reduce(const const_strided_view& in, const strided_view& out, int root,
              Token&& token) const {
    return reduce(in, out, root, options(), std::forward<Token>(token));
  }

  /// Reduces `in`, which is `size()` pieces as large as `out`, and gives piece r to rank r.
  /// In place: `out` is this rank's piece of `in`.
  template <detail::completion_token Token = asio::deferred_t>
  auto reduce_scatter(const const_strided_view& in, const strided_view& out,
                      const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::op_args(kind::reduce_scatter, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto reduce_scatter(const const_strided_view& in, const strided_view& out, Token&& token) const {
    return reduce_scatter(in, out, options(), std::forward<Token>(token));
  }

  /// Copies the root's `data` into every other rank's.
  template <detail::completion_token Token = asio::deferred_t>
  auto broadcast(const strided_view& data, int root, const options& opts = {},
                 Token&& token = {}) const {
    return initiate(detail::op_args(kind::broadcast, {}, data, root, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto broadcast(const strided_view& data, int root, Token&& token) const {
    return broadcast(data, root, options(), std::forward<Token>(token));
  }

  /// Completes once every rank has started it. It does not wait for work on a GPU, but it does wait
  /// for the initialisation of NCCL that `local_world` has begun.
  template <detail::completion_token Token = asio::deferred_t>
  auto barrier(const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::op_args(kind::barrier, {}, {}, 0, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto barrier(Token&& token) const {
    return barrier(options(), std::forward<Token>(token));
  }

  /// Concatenates the ranks' `in`, in rank order, in every rank's `out`, which is `size()` times as
  /// large. In place: `in` is this rank's piece of `out`.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_gather(const const_strided_view& in, const strided_view& out, const options& opts = {},
                  Token&& token = {}) const {
    return initiate(detail::op_args(kind::all_gather, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_gather(const const_strided_view& in, const strided_view& out, Token&& token) const {
    return all_gather(in, out, options(), std::forward<Token>(token));
  }

  /// As `all_gather`, where rank r gives `counts[r]` elements. All ranks pass the same `counts`.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_gather_v(const const_strided_view& in, const strided_view& out,
                    std::span<const std::size_t> counts, const options& opts = {},
                    Token&& token = {}) const {
    return initiate(detail::op_args(kind::all_gather_v, in, out, 0, opts).with_counts({}, counts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_gather_v(const const_strided_view& in, const strided_view& out,
                    std::span<const std::size_t> counts, Token&& token) const {
    return all_gather_v(in, out, counts, options(), std::forward<Token>(token));
  }

  /// Concatenates the ranks' `in`, in rank order, in the root's `out`. Other ranks' `out` is left
  /// alone and may be `{}`. In place: the root's `in` is its piece of `out`.
  template <detail::completion_token Token = asio::deferred_t>
  auto gather(const const_strided_view& in, const strided_view& out, int root,
              const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::op_args(kind::gather, in, out, root, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto gather(const const_strided_view& in, const strided_view& out, int root,
              Token&& token) const {
    return gather(in, out, root, options(), std::forward<Token>(token));
  }

  /// Gives piece r of the root's `in` to rank r's `out`. Other ranks' `in` is not read and may be
  /// `{}`. In place: the root's `out` is its piece of `in`.
  template <detail::completion_token Token = asio::deferred_t>
  auto scatter(const const_strided_view& in, const strided_view& out, int root,
               const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::op_args(kind::scatter, in, out, root, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto scatter(const const_strided_view& in, const strided_view& out, int root,
               Token&& token) const {
    return scatter(in, out, root, options(), std::forward<Token>(token));
  }

  /// Sends piece r of `in` to rank r, and receives piece r of `out` from it. `in` and `out` have
  /// the same size, a multiple of `size()`, and do not overlap.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_to_all(const const_strided_view& in, const strided_view& out, const options& opts = {},
                  Token&& token = {}) const {
    return initiate(detail::op_args(kind::all_to_all, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_to_all(const const_strided_view& in, const strided_view& out, Token&& token) const {
    return all_to_all(in, out, options(), std::forward<Token>(token));
  }

  /// As `all_to_all`, where piece r has `send_counts[r]` elements in `in` and `recv_counts[r]` in
  /// `out`. The counts add up to the sizes of the buffers.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_to_all_v(const const_strided_view& in, const strided_view& out,
                    std::span<const std::size_t> send_counts,
                    std::span<const std::size_t> recv_counts, const options& opts = {},
                    Token&& token = {}) const {
    return initiate(
        detail::op_args(kind::all_to_all_v, in, out, 0, opts).with_counts(send_counts, recv_counts),
        std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_to_all_v(const const_strided_view& in, const strided_view& out,
                    std::span<const std::size_t> send_counts,
                    std::span<const std::size_t> recv_counts, Token&& token) const {
    return all_to_all_v(in, out, send_counts, recv_counts, options(), std::forward<Token>(token));
  }

  /// Sends `data` to `peer`, which may be this rank. Sends and receives match in order, per peer
  /// and `options::tag`. It may complete before its receive starts, or only afterwards.
  /// Cancelling it fails the receive that matches it.
  template <detail::completion_token Token = asio::deferred_t>
  auto send(const const_strided_view& data, int peer, const options& opts = {},
            Token&& token = {}) const {
    return initiate(detail::op_args(kind::send, data, {}, peer, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto send(const const_strided_view& data, int peer, Token&& token) const {
    return send(data, peer, options(), std::forward<Token>(token));
  }

  /// Receives from `peer` into `data`, which has the dtype and size that were sent: otherwise it
  /// fails with `mismatch`, and the communicator goes on. Cancelled before it has matched, it
  /// leaves the message for the next receive.
  ///
  /// From `any_rank`, it takes the oldest message with its tag that no earlier receive takes, and
  /// `recv_any` also tells whose that is. A rank that is lost or has left is then an error only if
  /// its message has matched, or if it was the last of the others.
  template <detail::completion_token Token = asio::deferred_t>
  auto recv(const strided_view& data, int peer, const options& opts = {},
            Token&& token = {}) const {
    return initiate(detail::op_args(kind::recv, {}, data, peer, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto recv(const strided_view& data, int peer, Token&& token) const {
    return recv(data, peer, options(), std::forward<Token>(token));
  }

  /// A communicator with the same members and an order of its own, so that concurrent requests may
  /// reach their collectives in any order on different ranks. It waits for nothing.
  ///
  /// Ids belong to this communicator. Every member opens an id equally often, and the k-th openings
  /// match. A mismatch, `abort` or `close` on the lane affects neither this communicator nor its
  /// other lanes. Once a rank has dropped the lane, or has left this communicator without opening
  /// it, the operations that it never started fail elsewhere with `closed`.
  ///
  /// With more than 8 ranks, the others may hear of a dropped lane up to 250 ms later.
  ///
  /// Throws `exception`: `invalid_argument` if this rank still has a handle to an unclosed lane
  /// with that id, and `limit_exceeded` for a lane of a lane more than 32 deep. A rank that gets
  /// too many lanes ahead of another breaks this communicator with `limit_exceeded`: 262,144 in a
  /// world of under 8 ranks, 52,428 with 64, and 4,032 with 1,024.
  [[nodiscard]] communicator lane(std::uint64_t id) const;

  /// A collective that divides the ranks into one group for each `color`, ordered by `key` and then
  /// by their rank here. The groups use the same links, and do not depend on this communicator.
  ///
  /// **Completion** is `void(error, communicator)`. The handle is empty if `color` is negative.
  /// With GPUs, NCCL initialises at the new group's first device operation, as after a `shrink`.
  template <detail::completion_token<communicator> Token = asio::deferred_t>
  auto split(int color, int key, const options& opts = {}, Token&& token = {}) const {
    return initiate<communicator>(
        detail::op_args(kind::split, {}, {}, 0, opts).with_color(color, key),
        std::forward<Token>(token));
  }
  template <detail::completion_token<communicator> Token>
  auto split(int color, int key, Token&& token) const {
    return split(color, key, options(), std::forward<Token>(token));
  }

  /// Makes a new group of the members that have not died, left or been evicted, in their present
  /// order. If some have lost contact with each other, it keeps as many as still have all their
  /// links. All must call it. It works however this communicator has failed, and has an order of
  /// its own: the k-th calls match, whatever collectives came between.
  ///
  /// - **Completion** is `void(error, communicator)`. All survivors get the same members, perhaps
  ///   with one that has only just been lost: then shrink the result.
  /// - **Cancellation** or a timeout fails it on the others too, if some had yet to call it. After
  ///   that they may succeed, with this rank as a member. Either way, call it again on this
  ///   communicator: that call matches the others' next, or else gives the group that they have. A
  ///   rank that learns of the group from those next calls before it learns of the failure gets
  ///   that group from its first call.
  /// - **Errors**: `no_quorum` if this rank is among too few of the members that may be alive (see
  ///   `config::quorum`), and `peer_lost` if it is evicted, or left out for a failed link. Both are
  ///   final: later calls on this communicator give the same. On a lane whose parent has been
  ///   aborted it gives that error: shrink the parent.
  template <detail::completion_token<communicator> Token = asio::deferred_t>
  auto shrink(const options& opts = {}, Token&& token = {}) const {
    return initiate<communicator>(detail::op_args(kind::shrink, {}, {}, 0, opts),
                                  std::forward<Token>(token));
  }
  template <detail::completion_token<communicator> Token>
  auto shrink(Token&& token) const {
    return shrink(options(), std::forward<Token>(token));
  }

  /// A collective that makes a new world of this group, in order, and then the group that has sent
  /// `request`. The root passes the request, and the others an empty one. The new world has links
  /// of its own, and on each rank the executor and the `config` of the world that it comes from.
  /// This communicator can be used meanwhile, and is not affected by the outcome.
  ///
  /// - **Completion** is `void(error, communicator)`, once all are linked, and if all have a GPU,
  ///   NCCL has initialised. It succeeds on every survivor of both groups, or on none. The
  ///   exception is a rank that is cut off, or gives up, during the last vote: the others may then
  ///   get a world that has lost it.
  /// - **Errors**: `peer_lost` if a member of either group is lost, or two cannot link; `mismatch`
  ///   if the groups differ in algorithm, quorum or backend; `limit_exceeded` past
  ///   `config::max_size`; and those of `connect` for a GPU or a backend. `ranks()` lists only
  ///   members of this communicator, and is empty if the cause lies with the other group,
  ///   or is not known.
  /// - **Cancellation** or a timeout fails it on both groups. In the last vote, it first waits up
  /// to
  ///   a second for the outcome.
  template <detail::completion_token<communicator> Token = asio::deferred_t>
  auto admit(join_request&& request, int root, const options& opts = {}, Token&& token = {}) const {
    if (!group_) throw_empty("admit");
    return detail::initiate_join(group_, detail::admit_args(std::move(request.open_), root, opts),
                                 std::forward<Token>(token));
  }
  template <detail::completion_token<communicator> Token>
  auto admit(join_request&& request, int root, Token&& token) const {
    return admit(std::move(request), root, options(), std::forward<Token>(token));
  }

  /// A collective that asks an `acceptor` to admit this group. It is the other side of `admit`, and
  /// has the same completion, errors and cancellation. Rank 0 makes the call, with its `note` and
  /// the `host`, `port`, `secret` and `security` of its `where`. That `host` may list several, as
  /// in `"a, b:29501, [::1]:29502"`. Every address of each is tried, again and again, until a group
  /// takes the request up. The default timeout is `where.connect_timeout`.
  ///
  /// **Errors** are also `cancelled` if the request is declined, `unauthorized` for another secret,
  /// and `mismatch` for another security or protocol version.
  template <detail::completion_token<communicator> Token = asio::deferred_t>
  auto join(config where, std::string_view note = {}, const options& opts = {},
            Token&& token = {}) const {
    if (!group_) throw_empty("join");
    return detail::initiate_join(group_, detail::join_args_of(std::move(where), note, opts),
                                 std::forward<Token>(token));
  }
  template <detail::completion_token<communicator> Token>
  auto join(config where, std::string_view note, Token&& token) const {
    return join(std::move(where), note, options(), std::forward<Token>(token));
  }

  /// Finds out whether `flag` is true on every member. All must call it. Like `shrink`, it works
  /// however this communicator has failed, needs a quorum, and has an order of its own.
  ///
  /// - **Completion** is `void(error, bool)`. No two survivors get different answers. It is false
  ///   if a member is lost, leaves or is evicted before it votes, and may be if that happens while
  ///   they vote. After an error the answer is unknown: other members may have either.
  /// - **Cancellation** or a timeout fails it on the others too, unless they have the answer. The
  ///   votes stand. Each rank's next call on this communicator resumes them, so it must pass the
  ///   same `flag`; `false` after `true` is `invalid_argument`.
  /// - **Errors** are those of `shrink`, and are final for both. But a member that `shrink` would
  ///   leave out for a failed link may still get the answer.
  template <detail::completion_token<bool> Token = asio::deferred_t>
  auto agree(bool flag, const options& opts = {}, Token&& token = {}) const {
    return initiate<bool>(detail::op_args(kind::agree, {}, {}, 0, opts).with_flag(flag),
                          std::forward<Token>(token));
  }
  template <detail::completion_token<bool> Token>
  auto agree(bool flag, Token&& token) const {
    return agree(flag, options(), std::forward<Token>(token));
  }

  /// Gives up on the rank `member`, which may be alive but stuck. One member's call is enough, and
  /// it waits for nothing. It breaks this communicator and its lanes as `abort` does, but with
  /// `peer_lost`. Then `shrink` and `agree` do not wait for that rank, which counts against their
  /// quorum until it leaves or its process ends. If it wakes, its operations say that it was
  /// evicted. Throws `exception` (`invalid_argument`) if there is no such rank.
  void evict(int member) const;

  /// Waits until this communicator breaks: a member is lost or evicted, two members lose contact,
  /// or there is a mismatch, an `abort` or a `limit_exceeded`. A member that leaves does not break
  /// it. It also ends when another member has called `shrink` and this one has not, with the cause
  /// that the other knows of, or else `aborted`. It has no default timeout.
  ///
  /// - **Completion** is `void(error, error)`. It *succeeds*, with the cause as its result, so that
  ///   it can end `work || failed()`. As `||` waits for a success, `work` should not throw.
  /// - **Errors**: `closed` once this rank has closed or dropped the communicator.
  template <detail::completion_token<error> Token = asio::deferred_t>
  auto failed(const options& opts = {}, Token&& token = {}) const {
    return initiate<error>(detail::op_args(kind::failed, {}, {}, 0, opts),
                           std::forward<Token>(token));
  }
  template <detail::completion_token<error> Token>
  auto failed(Token&& token) const {
    return failed(options(), std::forward<Token>(token));
  }

  /// Breaks this communicator and its lanes on every rank: their pending and later operations fail
  /// with `aborted`. It waits for nothing, so buffers are still their operations' until those
  /// complete. `shrink` and `close` go on working. On an empty handle it does nothing.
  /// A lane's abort spares what a backend has committed to: see `backend::matches_by_id`.
  void abort() const;

  /// Waits for this rank's pending operations, delivers what they sent, and leaves the group,
  /// without waiting for other ranks to close. It closes this communicator's lanes too, but not the
  /// results of `split` and `shrink`. Operations started afterwards fail with `closed`, as do those
  /// of other ranks that this one never started. Closing again succeeds, as does closing a broken
  /// communicator. Cancelling it, or its timeout, ends only the wait. What was sent is safe from
  /// this process's exit once every communicator that shares these links has closed. After
  /// `config::liveness` it stops waiting for a peer to read control messages, like cancellations.
  template <detail::completion_token Token = asio::deferred_t>
  auto close(const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::op_args(kind::close, {}, {}, 0, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto close(Token&& token) const {
    return close(options(), std::forward<Token>(token));
  }

 private:
  friend class detail::comm_handle;
  using kind = detail::op_kind;

  [[noreturn]] static void throw_empty(std::string_view operation);

  template <class... Result, class Token>
  auto initiate(detail::op_args&& args, Token&& token) const {
    if (!group_) throw_empty(to_string(args.kind));
    return asio::async_initiate<Token, void(error, Result...)>(
        detail::initiation<detail::comm_handle, detail::comm_call, Result...>(group_), token,
        std::move(args));
  }

  std::shared_ptr<detail::comm_handle> group_;
};

}  // namespace convene
