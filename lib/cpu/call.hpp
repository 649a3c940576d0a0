#pragma once

// An algorithm is a coroutine that returns a `task` and takes a `call&` first; `direct::barrier` is
// the shortest example. `choose`, in algorithm.cpp, must pick the same one on every rank.
//
// - It runs under the engine's lock, so it must not block. It awaits only `call::wait`,
//   `call::yield` and other tasks, and suspends after about `kernels::slice_bytes` of local work.
// - Its k-th send to a rank matches that rank's k-th receive from it, which must have the same
//   size. It has to wait for all its requests before it returns.
// - It handles no failure, cancellation or timeout: the mesh cancels its requests, and it is
//   destroyed where it is suspended. So it keeps its requests in a `request_array`, and its scratch
//   in a `core::pooled_array` from `call::pool`.
// - An exception fails the operation. But `bad_alloc`, or any exception that destroys a request in
//   flight, fails the whole engine.

#include <algorithm>
#include <coroutine>
#include <span>
#include <utility>

#include <convene/detail/op_args.hpp>

#include "core/task.hpp"
#include "mesh/protocol.hpp"

namespace convene::cpu {

/// An algorithm's view of one collective: its validated arguments, and the means to send, receive
/// and wait. `comm::collective_op` owns it.
class call {
 public:
  call(mesh::protocol& protocol, mesh::operation& messages, core::pool& memory,
       const detail::op_args& arguments, dtype element) noexcept
      : args(arguments),
        type(element),
        rank(messages.ctx->ranks->rank()),
        size(messages.ctx->ranks->size()),
        pool(memory),
        protocol_(protocol),
        op_(messages) {}

  /// A stage of `whole` among `members`, which include this rank and are renumbered from 0. `whole`
  /// is not itself a stage, and all three arguments must outlive this one.
  call(call& whole, std::span<const int> members, const detail::op_args& arguments) noexcept
      : args(arguments),
        type(whole.type),
        rank(place_among(members, whole.rank)),
        size(static_cast<int>(members.size())),
        pool(whole.pool),
        protocol_(whole.protocol_),
        op_(whole.op_),
        whole_(whole),
        members_(members) {}

  call(const call&) = delete;
  call& operator=(const call&) = delete;

  const detail::op_args& args;
  const dtype type;
  const int rank;
  const int size;
  core::pool& pool;

  /// Returns `rank + distance` modulo `size`. Requires `-size < distance < size`.
  int ahead(int distance) const noexcept {
    const int place = rank + distance;
    return place < 0 ? place + size : place - (place >= size ? size : 0);
  }

  /// Starts a send. `req` and `data` must stay in place until `req` is done.
  void send(mesh::request& req, int peer, std::span<const std::byte> data) {
    protocol_.sends.send(op_, req, in_whole(peer), data);
  }

  /// Posts a receive, with the same rule. A `sink` is offered the bytes as they arrive, perhaps
  /// within this call. Those that it does not take go to `data`.
  void receive(mesh::request& req, int peer, std::span<std::byte> data,
               mesh::consumer* sink = nullptr) {
    protocol_.matching.receive(op_, req, in_whole(peer), data, sink);
  }

  /// The peer of `req`, in this call's numbering.
  int other_end(const mesh::request& req) const noexcept {
    return members_.empty() ? req.rank : place_among(members_, req.rank);
  }

  /// Must be called before `req` is destroyed, as `request_array` does. `req` can be in flight only
  /// during unwinding or after the engine has failed, and the protocol then has a dangling request.
  void retire(mesh::request& req) noexcept {
    if (req.done()) return;
    protocol_.sends.cancel_exposure(req);  // Its memory is about to be freed.
    whole_.dangles_ = true;
  }
  bool has_dangling_request() const noexcept { return dangles_; }

  /// The result of `wait` or `yield`. It never resumes the algorithm once the operation has failed.
  class awaiter {
   public:
    awaiter(call& c, bool yield) noexcept : call_(c), yield_(yield) {}

    bool await_ready() const noexcept { return !yield_ && !call_.failed() && call_.wait_is_over(); }
    void await_suspend(std::coroutine_handle<> waiting) const noexcept {
      call_.waiting_ = waiting;
      if (yield_) call_.protocol_.operations.make_runnable(call_.op_);
    }
    void await_resume() const noexcept {}

   private:
    call& call_;
    bool yield_;
  };

  /// Waits until all `requests` are done. A request that was never started counts as done.
  awaiter wait(std::span<const mesh::request> requests) noexcept {
    whole_.awaited_ = requests;
    return {whole_, false};
  }

  /// Yields to the event loop.
  awaiter yield() noexcept { return {whole_, true}; }

  /// Whether the buffers are so large that copies into them should bypass the cache.
  bool bypass_cache() const noexcept { return op_.bypass_cache; }
  bool failed() const noexcept { return static_cast<bool>(op_.failure); }

  /// For the owner, not the algorithm: resumes the algorithm if its wait is over.
  void advance() {
    if (waiting_ && wait_is_over()) std::exchange(waiting_, nullptr).resume();
  }

 private:
  static int place_among(std::span<const int> members, int member) noexcept {
    return static_cast<int>(std::ranges::find(members, member) - members.begin());
  }

  int in_whole(int peer) const noexcept {
    return members_.empty() ? peer : members_[static_cast<std::size_t>(peer)];
  }

  bool wait_is_over() noexcept {
    while (!awaited_.empty() && awaited_.front().done()) awaited_ = awaited_.subspan(1);
    return awaited_.empty();
  }

  mesh::protocol& protocol_;
  mesh::operation& op_;
  call& whole_ = *this;           // A stage waits through the whole call, which alone is advanced.
  std::span<const int> members_;  // Empty unless this is a stage.
  std::span<const mesh::request> awaited_;
  std::coroutine_handle<> waiting_;
  bool dangles_ = false;
};

/// An algorithm, or a part of one.
using task = core::basic_task<call>;

/// An algorithm's send and receive requests, which it retires on destruction.
class request_array : public core::pooled_array<mesh::request> {
 public:
  request_array(call& c, int count)
      : pooled_array(c.pool, static_cast<std::size_t>(count)), call_(c) {}
  ~request_array() {
    for (mesh::request& req : *this) call_.retire(req);
  }

  mesh::request& at(int index) const noexcept { return (*this)[static_cast<std::size_t>(index)]; }

 private:
  call& call_;
};

}  // namespace convene::cpu
