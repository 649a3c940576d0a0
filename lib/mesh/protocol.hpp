#pragma once

#include "core/pool.hpp"
#include "link/transport.hpp"
#include "mesh/context_table.hpp"
#include "mesh/evictor.hpp"
#include "mesh/failure_notifier.hpp"
#include "mesh/inline_messages.hpp"
#include "mesh/loss_tracker.hpp"
#include "mesh/matcher.hpp"
#include "mesh/offload_tracker.hpp"
#include "mesh/one_step.hpp"
#include "mesh/operation_tracker.hpp"
#include "mesh/quota_enforcer.hpp"
#include "mesh/receiver.hpp"
#include "mesh/sender.hpp"
#include "mesh/status_queries.hpp"
#include "mesh/stream_mux.hpp"
#include "mesh/survivor_vote.hpp"
#include "mesh/sweeper.hpp"
#include "mesh/unexpected_store.hpp"

namespace convene::mesh {

/// How much a rank keeps for each peer that is ahead of it.
struct limits {
  static limits for_size(int size) noexcept;

  std::size_t bytes = 0;  ///< A sender's credit: its eager bytes in flight or unmatched.
  /// The most that a peer's `quota_charge`s may total before the heaviest contexts are broken.
  std::size_t quota = 0;
  int slice = 256;  ///< How many operations, streams or contexts one call of a sweep visits.
  /// A lane of more ranks than these holds its `open` and `leave` frames back, as notices.
  int prompt_lane_size = 8;
};

/// One rank's end of the mesh. It holds the parts of the protocol, and passes each frame from the
/// links to the `on` of the part that handles it. An `on` returns false if the frame violates the
/// protocol, and ignores a frame about something that has ended here.
///
/// Each part's header lists first what the layers above may call, and then what is only for the
/// other parts. The parts' `clear` and `held_entries` are only for this class.
///
/// No part does I/O, reads a clock or calls its user, and none is thread-safe. If a call throws,
/// the state may be inconsistent, and only `sends.cancel_exposure` and `clear` may follow.
class protocol final : public link::endpoint {
 public:
  protocol(int rank, int size, const limits& most, core::pool& memory);
  protocol(const protocol&) = delete;
  protocol& operator=(const protocol&) = delete;
  ~protocol() { clear(); }

  /// Frees every context, stream and frame, and notifies no peer. Destroy the operations first.
  void clear() noexcept;

  int rank() const noexcept { return peers.rank(); }
  int size() const noexcept { return peers.size(); }

  /// The context of all peers. Like any context, it is valid until this rank leaves it.
  context& world() const noexcept { return *world_; }

  /// For tests of leaks: counts the contexts, streams, ids, RTSs, failed ranges and quota in use.
  std::size_t held_entries() const noexcept;

  std::size_t outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) override;
  void buffered(int peer, std::size_t bytes) noexcept override;
  void written(int peer, std::size_t bytes) override;
  std::byte* receive_buffer(int peer, const link::frame_head& raw) override;
  bool received(int peer, const link::frame_head& raw, const std::byte* payload) override;
  bool awaits_short_frames() const noexcept override { return one_steps.has_posted(); }
  void stalled(int peer) noexcept override { losses.suspect(peer); }
  void disconnected(int peer, const core::disconnection& end) override;

  core::pool& pool;
  peer_table peers;

  // Messages.
  operation_tracker operations;
  sender sends;
  matcher matching;
  receiver receives;
  one_step_tracker one_steps;
  unexpected_store unexpected;
  offload_tracker offloads;
  status_queries queries;

  // Groups, lanes and streams.
  context_table contexts;
  stream_mux streams;
  inline_messages inlines;
  survivor_vote votes;
  evictor evictions;

  // Failures.
  failure_notifier failures;
  loss_tracker losses;
  quota_enforcer quotas;
  sweeper sweeps;

 private:
  bool dispatch(int peer, const header& head, const std::byte* payload);

  bool dispatch_notices(int peer, std::span<const std::byte> payload);

  template <class Frame, class Part, class... Payload>
  bool dispatch_to_context(Part& part, int peer, const header& head, const Payload&... payload);

  context* world_ = nullptr;
};

}  // namespace convene::mesh
