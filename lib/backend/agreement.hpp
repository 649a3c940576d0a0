#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <convene/detail/op_args.hpp>

#include "backend/shared_order.hpp"
#include "core/list.hpp"
#include "core/pool.hpp"
#include "mesh/protocol.hpp"

namespace convene::backends {

/// Decides when one rank may start each of its operations: when all the participants are ready and
/// agree, and in an order that they all share. It does no I/O.
///
/// Each participant announces the operation to the others, and confirms when it has heard from them
/// all. Once all have confirmed, it proposes a stamp from its clock. The greatest proposal is the
/// operation's place, and moves the clock past itself. An operation may start when its place is
/// known and no other here can come before it. This is Skeen's multicast, which needs no bystander.
///
/// A proposal holds up later ones until it is answered, which is why all must confirm first: that
/// shows that they are not only ready, but listening.
class agreement {
 public:
  /// One operation. It may go once its exchange has ended.
  class entry : public core::sorted_hook {
   public:
    /// `x` has begun, and has not failed.
    entry(mesh::operation& mesh_op, const detail::op_args& arguments, core::pool& memory);

    /// This rank's proposal, until it is known.
    std::uint64_t timestamp() const noexcept { return timestamp_; }

    /// Whether this rank's part is done, and it waits for the others to vouch.
    bool has_sent_done() const noexcept { return stage_ == stage::done; }

    /// The ranks whose vouches have yet to come.
    std::vector<int> not_done() const;

    friend bool operator<(const entry& a, const entry& b) noexcept {
      return a.timestamp_ < b.timestamp_;
    }

    mesh::operation& mesh_op;
    const detail::op_args& args;

   private:
    friend class agreement;
    enum class stage { matching, ready, proposed, ordered, done };

    core::pooled_array<mesh::request> requests_;
    std::span<mesh::request> sends_;     // The ties that carry this rank's word,
    std::span<mesh::request> receives_;  // and those that bring the others'.
    std::size_t passed_ = 0;             // How many of those this stage is done with.
    stage stage_ = stage::matching;
    std::uint64_t timestamp_ = 0;
  };

  /// `binding`: an operation that only some ranks start would put the backend out of step.
  agreement(mesh::protocol& protocol, bool commits) noexcept
      : protocol_(protocol), commits_(commits) {}

  /// Takes turns with the other worlds of `order`. Call it before anything begins.
  void share(shared_order& order, std::uint64_t world, std::function<void()> waker) {
    registration_.emplace(order, world, std::move(waker));
  }

  void begin(entry& e);

  /// Call when the entry's exchange is ready, and has not ended.
  void advance(entry& e);

  /// The next to start, if one may. Call `pass` when it has been started. End its exchange with
  /// `succeed` or `vouch`, or with the node's `fail`.
  entry* take_next();

  /// For an entry that has been started, or has failed: lets other worlds go on.
  void unblock(entry& e);

  /// This rank's part has succeeded, and the exchange ends. But a receive waits until its sender
  /// says the same, since the send may yet be cancelled.
  void succeed(entry& e);

  /// As `succeed`, but the exchange ends, and becomes ready, once every participant has said so. A
  /// rank that aborts may leave the others with a success over its garbage.
  void confirm_done(entry& e);

 private:
  template <class Test>
  static bool all_peers(entry& e, Test passes) noexcept;
  void propose(entry& e);
  void finalise(entry& e);
  entry* publish_first();

  mesh::protocol& protocol_;
  const bool commits_;
  std::optional<shared_order::registration> registration_;
  std::uint64_t clock_ = 0;  // With a seat, the shared one counts.
  core::sorted<entry> proposed_;
};

}  // namespace convene::backends
