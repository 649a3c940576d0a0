#pragma once

#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/codec.hpp"
#include "core/counter.hpp"
#include "core/pool.hpp"
#include "link/ring.hpp"
#include "link/transport.hpp"
#include "mesh/context.hpp"
#include "mesh/send_queue.hpp"

namespace convene::mesh {

/// How much a rank keeps for each peer that is ahead of it.
struct limits {
  static limits for_size(int size) noexcept;

  std::size_t bytes = 0;  ///< A sender's credit: its eager bytes in flight or unmatched.
  /// The most that a peer's `quota_charge`s may total. Past it, the contexts that hold most break.
  std::size_t quota = 0;
  int slice = 256;  ///< How many operations, streams or contexts one call of a sweep visits.
};

/// For each of some peers, how many control frames had been queued at some moment.
using control_mark = std::vector<std::pair<int, std::uint64_t>>;

/// What a rank has sent and received for operations.
struct traffic {
  void count_sent(std::size_t bytes) noexcept {
    messages_sent.add();
    bytes_sent.add(bytes);
  }

  core::counter messages_sent;  ///< Of any size, including checks and inline messages.
  core::counter bytes_sent;
  core::counter bytes_received;
};

/// One rank's end of the mesh: it matches messages between ranks, bounds what goes unmatched, and
/// propagates failures. It does no I/O, reads no clock and is not thread-safe.
///
/// It never calls its user. When a request is done or an operation fails, the operation joins the
/// list behind `take_runnable`. A failed operation's requests have been cancelled: their buffers
/// are free. Operations name the ranks of their context's group; links name peers.
///
/// If a call throws, the state may be inconsistent. Only `cancel_exposure` and `clear` may follow.
class protocol final : public link::endpoint {
 public:
  protocol(int rank, int size, const limits& most, core::pool& memory);
  protocol(const protocol&) = delete;
  protocol& operator=(const protocol&) = delete;
  ~protocol();

  /// Frees every context, stream and frame, and notifies no peer. The operations must have gone.
  void clear() noexcept;

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }

  /// Call for every peer, this rank included, before anything else.
  void set_link(int peer, std::size_t max_payload, link::ring_pair* rings) noexcept {
    of(peer).max_payload = max_payload;
    of(peer).rings = rings;
  }

  /// The context of all peers. Like any other, it is valid until `leave`.
  context& world() const noexcept { return *world_; }

  /// Opens a child context. For a lane, `parent` must be less than `context::max_depth` deep.
  context& open(context& parent, context_key key);

  /// Gives a split's context its members, in rank order. Every member passes the same `peers`.
  void narrow(context& ctx, std::vector<int> peers);

  /// Breaks `ctx` and its lanes, on every rank. If `cause` is `aborted`, its message also names any
  /// loss that this rank knows of, since the abort may reach the other ranks first.
  void abort(context& ctx, const error& cause);

  /// Breaks only `ctx`, as a mismatch does. With `notify`, it does so on every rank.
  void fail_context(context& ctx, const error& cause, bool notify = true);

  /// Notifies the members that this rank starts nothing more on `ctx`. Its operations have ended.
  void leave(context& ctx);

  /// Gives the collective the context's next sequence number. It may fail at once; if `rejected` is
  /// set, it fails with that error on every rank.
  void begin_collective(operation& op, context& ctx, const signature& sig,
                        const error& rejected = {});

  /// Begins one send or receive with `rank`. It may fail at once.
  void begin_point_to_point(operation& op, context& ctx, const signature& sig, int rank,
                            std::uint32_t tag);

  /// Begins one send or receive on a stream that has not ended. End `op` before closing `s`.
  void begin_on_stream(operation& op, stream& s, const signature& sig);

  /// Opens a stream to `rank`; the stream may have ended already. A stream that has been opened or
  /// accepted is the caller's until `close_stream`, even past the end of its context.
  stream& open_stream(context& ctx, int rank, const stream_topic& topic);

  /// A substream also ends when `parent` does. `accept_substream` returns the oldest that the peer
  /// has opened, or null. Both require that `parent` still has its context.
  stream& open_substream(stream& parent);
  stream* accept_substream(stream& parent);

  /// Accepts the oldest stream on `topic` from `rank` or `any_peer`, now or when one comes.
  /// Acceptors are served in order. Call `cancel_accept` before destroying `acceptor`.
  void accept_stream(stream_acceptor& acceptor, context& ctx, int rank, const stream_topic& topic);
  static void cancel_accept(stream_acceptor& acceptor, context& ctx) noexcept;

  /// Sends a copy of at most `max_inline` bytes, unless the stream has ended. It takes no credit,
  /// so the stream's user has to bound how many such messages are unread.
  void send_inline(stream& s, std::string_view message, std::uint64_t label = 0);
  std::size_t max_inline(const stream& s) const noexcept { return of(s.peer).max_payload; }
  void pop_inline(stream& s);

  /// As `send_inline`, but takes credit. Requires `has_credit`, and that the stream has not ended.
  void send_inline_on_credit(stream& s, std::string_view message, std::uint64_t label);
  bool has_credit(const stream& s, std::size_t size) const noexcept {
    return size <= max_inline(s) && credit_for(size) <= of(s.peer).credit;
  }

  /// Whether the stream has not ended, and its inline messages so far have been written.
  bool is_flushed(const stream& s) const noexcept {
    const peer_state& p = of(s.peer);
    return !s.ended && !p.disconnected && p.out.controls_gone() == p.out.controls_queued();
  }
  void watch_flush(stream& s, flush_watch& watch) noexcept;

  /// Adds one to `acks_received` at the other end. The ack is delayed until `batch` are due, or
  /// until `send_acks`.
  void acknowledge(stream& s, std::uint64_t batch);
  bool has_acks_due() const noexcept { return !delayed_acks_.empty(); }
  void send_acks();

  /// If `cause` is empty, the peer's end becomes `finished`.
  void close_stream(stream& s, const error& cause);

  /// Begins a consensus on who of `parent` goes on. Returns the context that is narrowed to them.
  context& begin_shrink(operation& op, context& parent, bool needs_quorum);

  /// Call when a shrink has failed, before leaving its parent. The next shrink may resume `ctx`.
  void pause_shrink(context& ctx);

  /// Ends `op`, without failing it, once `ctx.ends_watches()`.
  void watch(operation& op, context& ctx);

  /// An operation's k-th send to a rank matches that rank's k-th receive from here, which has the
  /// same size. These do nothing once `op` has failed.
  void send(operation& op, request& req, int rank, std::span<const std::byte> data);
  void receive(operation& op, request& req, int rank, std::span<std::byte> data,
               consumer* sink = nullptr);

  /// As `send` and `receive`, for an offloaded operation: they post an agreement request, which
  /// stands for `size` bytes. `op` becomes runnable when one is `matched` or gets an agreement
  /// frame.
  void post_rts(operation& op, request& req, int rank, std::size_t size);
  void post_receive(operation& op, request& req, int rank, std::size_t size);

  /// These set `peer_ready`, `timestamp` and `peer_done` at the other end of an agreement request.
  void send_ready(const request& req) { send_agreement(req, frame_type::ready, 0); }
  void send_timestamp(const request& req, std::uint64_t timestamp) {
    send_agreement(req, frame_type::timestamp, timestamp);
  }
  void send_done(const request& req) { send_agreement(req, frame_type::done, 0); }

  /// Shields an `uncommitted` operation from its context's failures. It then fails only by `fail`,
  /// when one of its peers reports a failure or is lost, or by an `abort` of the context's root.
  void commit(operation& op);

  /// Call after a collective's first sends: if none was to the next rank, sends it the signature.
  void send_check(operation& op);

  /// Sends a `status_query` to each rank that is not known to have started the collective.
  void query_status(operation& op);

  /// The ranks that `op` is waiting for: those not known to have started it, if there are any.
  std::vector<int> awaited(operation& op) const;

  /// Fails `op` with `cause`, on every rank. A send that it is too late to cancel succeeds instead.
  void fail(operation& op, const error& cause);

  /// Ends a collective whose requests are all done. A send or receive ends by itself.
  void finish(operation& op);

  /// Ends an offloaded operation as a success.
  void finish_offloaded(operation& op);

  /// Whether a failure or a leave affects more than one call could visit. `sweep` applies it to the
  /// rest, a slice at a time; until then they behave as if it had yet to arrive.
  bool is_behind() const noexcept { return behind_; }
  void sweep();

  /// Applies such failures to `ctx` now, so that what begins next fails at once. Streams may lag.
  void bring_up_to_date(context& ctx);

  /// Fails `op` now if a sweep is about to.
  void bring_up_to_date(operation& op);

  /// Cancels a single-copy send's exposure. Returns false if the receiver has read it all already.
  bool cancel_exposure(request& req) noexcept;

  /// Whether any receive has a single-copy message to read. `read_remote` reads one slice of one.
  bool has_remote_reads() const noexcept { return !remote_reads_.empty(); }
  void read_remote();

  /// Any thread may read it.
  const traffic& totals() const noexcept { return traffic_; }

  bool has_runnable() const noexcept { return !runnable_.empty(); }
  operation& take_runnable() noexcept {
    operation& op = runnable_.front();
    runnable_.pop_front();
    return op;
  }
  void make_runnable(operation& op) noexcept {
    if (!is_linked<in_queue>(op)) runnable_.push_back(op);
  }

  /// The peers that have got frames since `outgoing` last gave them none. The caller clears it.
  std::vector<int>& new_writers() noexcept { return new_writers_; }
  bool has_writers() const noexcept { return writers_ > 0; }
  bool has_output() const noexcept;

  /// Marks the control frames queued so far for `ranks`. `has_sent` says if they have all gone.
  control_mark mark_controls(const group& ranks) const;
  bool has_sent(const control_mark& mark) const noexcept;

  /// Whether a success here depends on a frame that has yet to be written to `peer`, or on any of
  /// the last `bytes` that were.
  bool relies_on_last(int peer, std::uint64_t bytes) const noexcept {
    const peer_state& p = of(peer);
    return !p.disconnected && (p.relies_on_queue || bytes > p.out.bytes_written() - p.needed_bytes);
  }

  /// Records that a success here depends on all that is written, or also queued, for `peer`.
  void rely_on_written(int peer) noexcept { of(peer).needed_bytes = of(peer).out.bytes_written(); }
  void rely_on_queued(int peer) noexcept {
    rely_on_written(peer);
    of(peer).relies_on_queue = !of(peer).out.empty();
  }

  /// Whether it has used any link's rings itself since this was last asked.
  bool take_ring_use() noexcept { return std::exchange(used_rings_, false); }

  /// Whether any group has been aborted since this was last asked.
  bool take_aborts() noexcept { return std::exchange(aborted_group_, false); }

  /// Whether it keeps a left context or a closed stream only because a peer has yet to open it.
  bool awaits_openings() const noexcept { return of(rank_).quota_used > 0; }

  /// How many things it holds: contexts, streams, ids, unexpected frames, RTSs and failed ranges.
  std::size_t held_entries() const noexcept;

  std::size_t outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) override;
  void buffered(int peer, std::size_t bytes) noexcept override {
    of(peer).out.mark_buffered(bytes);
  }
  void written(int peer, std::size_t bytes) override;
  std::byte* receive_buffer(int peer, const link::frame_head& raw) override;
  bool received(int peer, const link::frame_head& raw, const std::byte* payload) override;
  void stalled(int peer) noexcept override;
  void disconnected(int peer, const core::disconnection& end) override;

 private:
  friend class fast_path;

  struct peer_state {
    /// Whether a frame can go straight into the ring, past the send queue.
    bool can_write_now(std::size_t length) noexcept {
      return rings != nullptr && length <= max_payload && !disconnected && out.nothing_urgent() &&
             rings->out.has_room(length);
    }

    link::remote_memory* remote() const noexcept {
      return rings != nullptr ? rings->remote : nullptr;
    }

    send_queue out;
    bool writing = false;         // It is among the link's writers.
    bool disconnected = false;    // Its link has ended; the peer may be alive.
    bool certainly_gone = false;  // It has ended, and is not just unreachable.
    std::string why_disconnected;
    std::map<int, std::string> lost_by;  // The peers that cannot reach it, and their reasons.
    std::size_t max_payload = 0;
    link::ring_pair* rings = nullptr;
    std::uint64_t needed_bytes = 0;
    bool relies_on_queue = false;
    errc loss = errc::peer_lost;  // What the end of its link is to be reported as.

    std::size_t credit = 0;      // What we may still send eagerly.
    std::size_t spent = 0;       // What it has sent eagerly, less the credit that we have returned.
    std::size_t freed = 0;       // The part of `spent` that we could return.
    std::size_t quota_used = 0;  // Our own counts what `awaits_openings` waits for.

    std::uint64_t last_context_id = 0;
    std::unordered_map<std::uint64_t, context*> contexts;  // By the peer's id for them.
    context* recent = nullptr;

    std::uint64_t last_rts_sent = 0;                        // The id of our latest RTS.
    std::uint64_t last_rts_received = 0;                    // The id of the peer's latest.
    std::unordered_map<std::uint64_t, request*> sending;    // By the id of our RTS.
    std::unordered_map<std::uint64_t, request*> receiving;  // By the id of the peer's RTS.
    std::unordered_map<std::uint64_t, unexpected_frame*> unexpected_rts;  // By id.

    std::uint64_t last_stream_opened = 0;                // The id of our latest stream.
    std::uint64_t last_stream_received = 0;              // The id of the peer's latest.
    std::unordered_map<std::uint64_t, stream*> streams;  // By key.
    list<flush_watch, in_queue> flush_watches;
  };

  /// A frame addressed to an operation, whether it has just come or has been waiting.
  struct incoming {
    int peer;
    const header& head;
    std::uint64_t size;
    const std::byte* payload;
    const error& failure;
  };

  peer_state& of(int peer) noexcept { return peers_[static_cast<std::size_t>(peer)]; }
  const peer_state& of(int peer) const noexcept { return peers_[static_cast<std::size_t>(peer)]; }
  bool is_absent(const context& ctx, int peer) const noexcept {
    return of(peer).disconnected || ctx.of(peer).left;
  }

  /// The context that `peer` calls `id`; null if this rank has no more interest in it.
  context* find_context(int peer, std::uint64_t id) noexcept {
    peer_state& p = of(peer);
    if (p.recent != nullptr && p.recent->of(peer).id == id) return p.recent;
    const auto found = p.contexts.find(id);
    return found == p.contexts.end() ? nullptr : p.recent = found->second;
  }

  // protocol.cpp: starting and ending operations here.
  void make_world();
  bool write_now(peer_state& p, const header& head, const std::byte* payload) noexcept;
  static void track(operation& op, request& req, int peer, std::size_t size, request::phase state);
  static void make_rts(const operation& op, request& req, peer_state& p) noexcept;
  void complete(request& req);
  void want_write(int peer);
  void send_control(int peer, header head, std::string_view payload = {});
  void send_control_to_all(const context& ctx, header head, std::string_view payload = {});
  void frame_sent(request& req);

  // matching.cpp: frames that come in.
  bool dispatch(int peer, const header& head, const std::byte* payload);
  bool route(const incoming& frame);
  bool check_signature(operation& op, int peer, const header& head);
  void adopt_unexpected(operation& op, context& ctx);
  void send_status(const context& ctx, int peer);
  void match_or_queue(match_queues& queues, const incoming& frame);
  void match(request& req, const incoming& frame);
  void match_unexpected(request& req, unexpected_frame& waiting);
  void send_cts(request& req);
  void deliver(request& req, std::span<const std::byte> bytes);
  void queue_unexpected(list<unexpected_frame, in_queue>& queue, const incoming& frame);
  void release(unexpected_frame& waiting) noexcept;
  void discard_all(list<unexpected_frame, in_queue>& queue);
  void return_credit(int peer, const header& head);
  bool on_cts(int peer, const header& head);
  bool on_data(int peer, const header& head, const std::byte* payload);

  // single_copy.cpp: messages that the receiver reads in the sender's memory.
  static bool expose(peer_state& p, const operation& op, std::span<const std::byte> data) noexcept;
  bool begin_read(request& req);
  bool on_ats(int peer, const header& head);

  // failure.cpp: things that go wrong, here or elsewhere.
  void fail_operation(operation& op, const error& cause, bool notify);
  void cancel_request(request& req, const error& cause, bool notify);
  void cancel_send(request& req, const error& cause, bool notify);
  void fail_collectives(context& ctx, std::uint64_t first, std::uint64_t end, const error& cause,
                        bool notify);
  void send_failed(context& ctx, std::uint64_t first, std::uint64_t end, const error& cause);
  void send_broken(const context& ctx);
  void abort_tree(context& ctx, const error& cause, bool notify = true);
  void discard_unexpected(context& ctx, std::uint64_t first, std::uint64_t end);
  void fail_for_absent(operation& op, int peer);
  bool on_control(int peer, const header& head, const std::byte* payload, const error& cause);
  void on_request_failed(int peer, const header& head, const error& cause);

  // losses.cpp: links that have ended.
  error absence(const context& ctx, int peer) const;
  error loss_of(const context& ctx, int peer) const;
  void report_unreachable(int peer);
  bool on_unreachable(int reporter, const header& head, const std::byte* payload);
  void spread_loss(int peer);
  void apply_losses(context& ctx);

  // sweeps.cpp: applying a context's state to all that it holds.
  void sweep_operations(context& ctx);
  void sweep_children(context& ctx);
  void begin_sweep(context& ctx);
  void run_sweeps(bool with_backlog);
  bool step_backlog();
  bool step(context& ctx);
  void fail_next_collective(context& ctx);
  void check_point_to_point(operation& op);
  bool discard_next_unexpected(context& ctx);
  void finish_sweeps();

  // offload.cpp: operations whose data goes through a backend.
  void send_agreement(const request& req, frame_type type, std::uint64_t timestamp);
  bool on_agreement(int peer, const header& head);
  static std::vector<int> awaited_in_agreement(const operation& op);
  void abort_committed(context& ctx, const error& cause);
  void fail_committed(context& root, int lost_peer);

  // contexts.cpp: the tree of contexts.
  context& make_context(context* parent, context_key key);
  context& make_orphan(const context& parent, context_key key, const error& cause);
  context& next_opening(context& parent, context_key key, int peer);
  void learn_id(context& ctx, int peer, std::uint64_t id);
  void forget_id(context& ctx, int peer) noexcept;
  void stop_awaiting(context& ctx, int peer);
  bool on_open(int peer, const header& head);
  void exclude(context& ctx, int peer);
  void activate(context& ctx);
  void on_leave(context& ctx, int peer, std::uint64_t started);
  void apply_leave(context& ctx, int peer);
  void inherit(context& child);
  void inherit_departures(context& child);
  void orphan(context& child);
  void drop_unopened(context& parent, context_key key);
  void destroy(context& ctx);
  void mark_for_collection(context& ctx) noexcept {
    if (!is_linked<in_queue>(ctx)) collectable_.push_back(ctx);
  }
  void collect_contexts();
  void retire_matched(context& parent, context_key key);

  // streams.cpp
  stream& make_stream(context& ctx, int peer, const stream_topic& topic);
  void learn_key(stream& s, std::uint64_t key);
  stream* find_stream(int peer, std::uint64_t key) noexcept;
  void claim(stream& s);
  error why_unacceptable(const stream_acceptor& acceptor, const context& ctx) const;
  void end_stream(stream& s, const error& cause);
  void check_stream(stream& s);
  void fail_next_acceptor(context& ctx);
  void forget_stream(stream& s);
  void detach(stream& s, const error& cause);
  void destroy(stream& s);
  bool on_stream_open(int peer, const header& head);
  void on_inline(const incoming& frame);
  void end_flush_watches(peer_state& p) noexcept;
  void wake_users(stream& s) noexcept;
  void send_ack(stream& s);
  void on_ack(int peer, const header& head) noexcept;
  void on_stream_close(int peer, const header& head, const error& cause);

  // shrinking.cpp
  context& open_shrink(context& parent, bool needs_quorum);
  void announce_shrink(shrink_state& s);
  void on_shrink_control(context& parent, int peer, const header& head, const error& cause);
  bool on_shrink_frame(context& ctx, int peer, const header& head, const std::byte* payload,
                       const error& cause);
  void conclude_shrink(context& ctx);
  link_state links_in(const context& ctx) const;
  void send_vote(context& ctx);
  void advance_shrink(context& ctx);

  // limits.cpp
  bool enforce_quota(int peer);
  void enforce_own_quota();
  void bound_controls(context& ctx, int peer);

  int rank_;
  int size_;
  limits limits_;
  core::pool& pool_;
  std::vector<peer_state> peers_;
  sweep_list<context, in_mesh> contexts_;  // Its sweep applies `lost_peers_` to each.
  list<context, in_queue> collectable_;    // Contexts that may no longer be needed.
  list<stream, in_mesh> streams_;
  list<unexpected_frame, in_mesh> unexpected_;
  list<stream, in_delayed_acks> delayed_acks_;
  std::uint64_t last_acceptor_ = 0;
  context* world_ = nullptr;
  std::vector<int> lost_peers_;  // Lost by this rank or another, in the order of discovery here.
  peer_set suspects_;
  list<context, in_sweep> fresh_;           // Sweeps that the current call has begun, newest first.
  list<context, in_sweep> backlog_;         // Sweeps that earlier calls have left unfinished.
  list<mesh::outgoing, in_queue> dropped_;  // Frames for lost peers.
  bool sweeping_ = false;
  bool behind_ = false;
  list<operation, in_queue> runnable_;
  list<request, in_queue> remote_reads_;
  traffic traffic_;
  std::vector<int> new_writers_;
  std::size_t writers_ = 0;  // How many peers are `writing`.
  bool used_rings_ = false;
  bool aborted_group_ = false;
  std::size_t unfreed_ = 0;  // Our own `quota_used`, when `enforce_quota` last freed too little.
};

/// The payload of a control frame that carries an error.
inline std::string encoded(const error& cause) { return core::encoder().put(cause).bytes(); }

}  // namespace convene::mesh
