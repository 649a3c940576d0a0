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

/// Decides when one rank may start each offloaded operation: once all the participants are ready
/// and their signatures match, and in an order that they all share. It does no I/O.
///
/// Each participant sends the others an RTS, and a `ready` frame once it has all of theirs. When
/// all are ready, it proposes a timestamp from its clock. The greatest proposal is final, and moves
/// the clock past itself. An operation may start when its timestamp is final and no other here can
/// come before it. This is Skeen's multicast, which involves no rank but the participants.
///
/// A proposal holds up later operations until all the participants have proposed. That is why
/// `ready` comes first: a rank sends it from its loop, so it is likely to propose soon.
class agreement {
 public:
  /// One operation's state in the agreement. It may be destroyed once `mesh_op` has ended.
  class entry : public core::sorted_hook {
   public:
    /// The last step that this rank has taken. `ordered` means that the timestamp is final.
    enum class stage { matching, ready, proposed, ordered, done };

    /// Requires that `op` has begun, and has not failed.
    entry(mesh::operation& op, const detail::op_args& arguments, core::pool& memory);

    /// This rank's proposal, and from `stage::ordered` on the final timestamp.
    std::uint64_t timestamp() const noexcept { return timestamp_; }

    /// Whether this rank's part has succeeded, and it waits for the others' `done` frames. The
    /// stage alone cannot tell, since a send that `succeed` has ended is also in `stage::done`.
    bool awaits_done() const noexcept { return stage_ == stage::done && mesh_op.ctx != nullptr; }

    /// The ranks whose `done` frames have yet to come.
    std::vector<int> not_done() const;

    friend bool operator<(const entry& a, const entry& b) noexcept {
      return a.timestamp_ < b.timestamp_;
    }

    mesh::operation& mesh_op;
    const detail::op_args& args;

    // The rest is for `agreement`.

    stage current_stage() const noexcept { return stage_; }
    void post_requests(mesh::offload_tracker& offloads);

    /// Whether every other participant has sent what this stage waits for.
    bool has_heard_from_all() noexcept;

    /// These enter the stages in turn. All but `order` send a frame to the other participants.
    void announce_ready(mesh::offload_tracker& offloads);
    void propose(mesh::offload_tracker& offloads, std::uint64_t proposal);
    void order() noexcept;
    void announce_done(mesh::offload_tracker& offloads);

    /// Enters `stage::done` without sending a frame, for a receive that awaits its sender's `done`.
    void await_done() noexcept { stage_ = stage::done; }

   private:
    // A collective has two requests for each peer. A send or receive has one, in both spans.
    core::pooled_array<mesh::agreement_request> requests_;
    std::span<mesh::agreement_request> sends_;     // These address this rank's agreement frames.
    std::span<mesh::agreement_request> receives_;  // These record the other ranks' frames.
    std::size_t heard_ = 0;  // How many of `receives_` have what this stage waits for.
    stage stage_ = stage::matching;
    std::uint64_t timestamp_ = 0;
  };

  /// With `commits`, proposing commits this rank. A backend that matches by order needs that, since
  /// an operation that only some ranks start would put it out of step.
  agreement(mesh::protocol& protocol, bool commits) noexcept
      : protocol_(protocol), commits_(commits) {}

  /// Shares one order with the other worlds of `order`. Call it before any `begin`.
  void share(shared_order& order, std::uint64_t world, std::function<void()> waker) {
    registration_.emplace(order, world, std::move(waker));
  }

  void begin(entry& e);

  /// Call when the protocol has made `e.mesh_op` runnable, and it has not ended.
  void advance(entry& e);

  /// Returns the next entry that may start, or null. Call `unblock` once it has been started. End
  /// its operation with `succeed`, `confirm_done` or the protocol's `fail`.
  entry* take_next();

  /// Call when `e` has been started or has failed. Removes it from the order, so that it holds up
  /// no later operation, of this world or another.
  void unblock(entry& e);

  /// Ends an operation whose part on this rank has succeeded. But a receive first waits for its
  /// sender's `done` frame, since the send may yet be cancelled.
  void succeed(entry& e);

  /// As `succeed`, but the operation ends, and becomes runnable, only once every participant has
  /// sent `done`: a rank that aborts may leave the others with garbage and no error.
  void confirm_done(entry& e);

 private:
  void propose(entry& e);
  void finalise(entry& e);
  entry* publish_first();

  mesh::protocol& protocol_;
  const bool commits_;
  std::optional<shared_order::registration> registration_;
  std::uint64_t clock_ = 0;  // With a registration, proposals come from the shared clock instead.
  core::sorted<entry> proposed_;  // Entries that have proposed and not started, by timestamp.
};

}  // namespace convene::backends
