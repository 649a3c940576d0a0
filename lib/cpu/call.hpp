#pragma once

#include <algorithm>
#include <coroutine>
#include <span>
#include <utility>

#include <convene/detail/op_args.hpp>

#include "core/task.hpp"
#include "mesh/protocol.hpp"

namespace convene::cpu {

/// What an algorithm works with: one operation's checked arguments, and its messages.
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

  /// A stage of `whole` among some of its ranks, this one included, which it numbers afresh.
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

  /// The rank `distance` places further in cyclic order, less than once round in either direction.
  int ahead(int distance) const noexcept {
    const int place = rank + distance;
    return place < 0 ? place + size : place - (place >= size ? size : 0);
  }

  void send(mesh::request& req, int peer, std::span<const std::byte> data) {
    protocol_.sends.send(op_, req, in_whole(peer), data);
  }

  void receive(mesh::request& req, int peer, std::span<std::byte> data,
               mesh::consumer* sink = nullptr) {
    protocol_.matching.receive(op_, req, in_whole(peer), data, sink);
  }

  int other_end(const mesh::request& req) const noexcept {
    return members_.empty() ? req.rank : place_among(members_, req.rank);
  }

  /// Call before `req` is destroyed. It is still in use only during unwinding, or if the engine has
  /// failed. The protocol is then left with a dangling request.
  void retire(mesh::request& req) noexcept {
    if (req.done()) return;
    protocol_.sends.cancel_exposure(req);  // Its memory is about to be freed.
    whole_.dangles_ = true;
  }
  bool has_dangling_request() const noexcept { return dangles_; }

  /// Once the operation has failed, the algorithm is never resumed from these.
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

  /// Waits until `requests` are done.
  awaiter wait(std::span<const mesh::request> requests) noexcept {
    whole_.awaited_ = requests;
    return {whole_, false};
  }

  /// Yields to the event loop.
  awaiter yield() noexcept { return {whole_, true}; }

  bool bypass_cache() const noexcept { return op_.bypass_cache; }
  bool failed() const noexcept { return static_cast<bool>(op_.failure); }

  /// Continues the algorithm if what it waits for has happened.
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
  call& whole_ = *this;
  std::span<const int> members_;
  std::span<const mesh::request> awaited_;
  std::coroutine_handle<> waiting_;
  bool dangles_ = false;
};

/// An algorithm, or a part of one.
using task = core::basic_task<call>;

/// An algorithm's send and receive requests.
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
