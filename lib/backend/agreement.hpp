#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <convene/detail/request.hpp>

#include "backend/shared_order.hpp"
#include "core/list.hpp"
#include "core/pool.hpp"
#include "mesh/node.hpp"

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
    entry(mesh::exchange& x, const detail::request& arguments, core::pool& memory);

    /// This rank's proposal, until it is known.
    std::uint64_t place() const noexcept { return place_; }

    /// Whether this rank's part is done, and it waits for the others to vouch.
    bool has_vouched() const noexcept { return stage_ == stage::vouched; }

    /// The ranks whose vouches have yet to come.
    std::vector<int> unvouched() const;

    friend bool operator<(const entry& a, const entry& b) noexcept { return a.place_ < b.place_; }

    mesh::exchange& exchange;
    const detail::request& args;

   private:
    friend class agreement;
    enum class stage { gathering, confirmed, proposed, placed, vouched };

    core::pooled_array<mesh::transfer> ties_;
    std::span<mesh::transfer> speaking_;  // The ties that carry this rank's word,
    std::span<mesh::transfer> hearing_;   // and those that bring the others'.
    std::size_t heard_ = 0;               // How many of those this stage is done with.
    stage stage_ = stage::gathering;
    std::uint64_t place_ = 0;
  };

  /// `binding`: an operation that only some ranks start would put the backend out of step.
  agreement(mesh::node& node, bool binding) noexcept : node_(node), binding_(binding) {}

  /// Takes turns with the other worlds of `order`. Call it before anything begins.
  void share(shared_order& order, std::uint64_t world, std::function<void()> waker) {
    seat_.emplace(order, world, std::move(waker));
  }

  void begin(entry& e);

  /// Call when the entry's exchange is ready, and has not ended.
  void advance(entry& e);

  /// The next to start, if one may. Call `pass` when it has been started. End its exchange with
  /// `succeed` or `vouch`, or with the node's `fail`.
  entry* take_next();

  /// For an entry that has been started, or has failed: lets other worlds go on.
  void pass(entry& e);

  /// This rank's part has succeeded, and the exchange ends. But a receive waits until its sender
  /// says the same, since the send may yet be cancelled.
  void succeed(entry& e);

  /// As `succeed`, but the exchange ends, and becomes ready, once every participant has said so. A
  /// rank that aborts may leave the others with a success over its garbage.
  void vouch(entry& e);

 private:
  template <class Test>
  static bool all_ties(entry& e, Test passes) noexcept;
  void propose(entry& e);
  void place(entry& e);
  entry* show_first();

  mesh::node& node_;
  const bool binding_;
  std::optional<shared_order::seat> seat_;
  std::uint64_t clock_ = 0;  // With a seat, the shared one counts.
  core::sorted<entry> proposed_;
};

}  // namespace convene::backends
