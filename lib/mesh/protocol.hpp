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

/// How much a node keeps for each peer that is ahead of it.
struct limits {
  static limits for_size(int size) noexcept;

  std::size_t bytes = 0;  ///< Of unasked messages, on the way or unmatched. Senders keep to it.
  std::size_t quota = 0;  ///< Past it, the lanes that hold most of them break.
  int slice = 256;  ///< How many operations, lines or lanes one call visits when many fail at once.
};

/// A point in the stream of notices to some peers.
using control_mark = std::vector<std::pair<int, std::uint64_t>>;

/// What a node has sent and received for operations.
struct traffic {
  void count_sent(std::size_t bytes) noexcept {
    messages_sent.add();
    bytes_sent.add(bytes);
  }

  core::counter messages_sent;  ///< Whatever their size; checks and notes too.
  core::counter bytes_sent;
  core::counter bytes_received;
};

/// One rank's end of the mesh: it matches messages between ranks, bounds what goes unmatched, and
/// spreads the news of failures. It does no I/O, reads no clock and is not thread-safe.
///
/// It never calls its user. When a transfer is done or an exchange fails, the exchange joins the
/// list behind `take_ready`. A failed exchange's transfers have been withdrawn: their buffers are
/// free. Operations name the ranks of their lane's group; links name peers.
///
/// If a call throws, the node may be left inconsistent. Only `recall` and `clear` may follow.
class protocol final : public link::endpoint {
 public:
  protocol(int rank, int size, const limits& most, core::pool& memory);
  protocol(const protocol&) = delete;
  protocol& operator=(const protocol&) = delete;
  ~protocol();

  /// Forgets every lane, line and frame, with no word to anybody. The exchanges have gone.
  void clear() noexcept;

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }

  /// Call for every peer, this rank included, before anything else.
  void set_link(int peer, std::size_t max_payload, link::ring_pair* rings) noexcept {
    of(peer).max_payload = max_payload;
    of(peer).rings = rings;
  }

  /// The lane of all peers. Like any other, it is valid until `leave`.
  context& world() const noexcept { return *world_; }

  /// Opens a lane of `parent`, which is less than `lane::max_depth` deep if it is a plain one.
  context& open(context& parent, context_key key);

  /// Gives the lane of a split its members, in rank order. They all do the same.
  void narrow(context& ctx, std::vector<int> peers);

  /// Breaks `l` and its plain lanes, on every rank. An `aborted` also names any loss that this rank
  /// knows of, since it may reach the others first.
  void abort(context& ctx, const error& cause);

  /// Breaks only `ctx`, as a mismatch does. With `notify`, it does so on every rank.
  void fail_context(context& ctx, const error& cause, bool notify = true);

  /// Tells the others that this rank will start nothing more on `l`. Its exchanges have ended.
  void leave(context& ctx);

  /// Gives the collective the lane's next number. It may fail at once, and does so on every
  /// rank if it is `refused`.
  void begin_collective(operation& op, context& ctx, const signature& sig,
                        const error& rejected = {});

  /// For one send or receive with `rank`. It may fail at once.
  void begin_point_to_point(operation& op, context& ctx, const signature& sig, int rank,
                            std::uint32_t tag);

  /// The same, on a line that has not ended. End `x` before hanging up.
  void begin_on_stream(operation& op, stream& s, const signature& sig);

  /// Opens a line to `rank`, which may have ended already. Every line that one of these gives is
  /// the caller's until `hang_up`, even past the end of its lane.
  stream& open_stream(context& ctx, int rank, const stream_topic& topic);

  /// A line that also ends when `trunk` does. It is answered by `answer_branch`, which gives the
  /// oldest, or null. Both require that the trunk still has its lane.
  stream& open_substream(stream& parent);
  stream* accept_substream(stream& parent);

  /// Answers the oldest line on `subject` from `rank` or `any_peer`, now or when one comes.
  /// Listeners are served in order. Call `stop_listening` before `ear` goes.
  void accept_stream(stream_acceptor& acceptor, context& ctx, int rank, const stream_topic& topic);
  static void cancel_accept(stream_acceptor& acceptor, context& ctx) noexcept;

  /// Copies a note of at most `max_note` bytes, which takes no credit: the protocol on the
  /// line has to bound them. It is dropped if the line has ended.
  void send_inline(stream& s, std::string_view message, std::uint64_t label = 0);
  std::size_t max_inline(const stream& s) const noexcept { return of(s.peer).max_payload; }
  void pop_inline(stream& s);

  /// The same for a note that does, on a line that has not ended and `can_afford` it.
  void send_inline_on_credit(stream& s, std::string_view message, std::uint64_t label);
  bool has_credit(const stream& s, std::size_t size) const noexcept {
    return size <= max_inline(s) && credit_for(size) <= of(s.peer).credit;
  }

  /// Whether the notes so far have been written, and it has not ended.
  bool is_flushed(const stream& s) const noexcept {
    const peer_state& p = of(s.peer);
    return !s.ended && !p.gone && p.out.controls_gone() == p.out.controls_queued();
  }
  void watch_flush(stream& s, flush_watch& watch) noexcept;

  /// Adds one to the `receipts` at the other end: once there are `batch` to add, or at
  /// `send_receipts`.
  void acknowledge(stream& s, std::uint64_t batch);
  bool has_acks_due() const noexcept { return !delayed_acks_.empty(); }
  void send_acks();

  /// With no cause, the peer's end becomes `finished`.
  void close_stream(stream& s, const error& cause);

  /// Agrees on who of `parent` goes on, and returns the lane that is then narrowed to them.
  context& begin_shrink(operation& op, context& parent, bool needs_quorum);

  /// Call when that has failed, before leaving `parent`. The next call may go on with `l`.
  void pause_shrink(context& ctx);

  /// `x` ends, without failing, once `l` `ends_watches`.
  void watch(operation& op, context& ctx);

  /// The k-th send to a rank in an exchange meets that rank's k-th receive from here, which has the
  /// same size. These do nothing once `x` has failed.
  void send(operation& op, request& req, int rank, std::span<const std::byte> data);
  void receive(operation& op, request& req, int rank, std::span<std::byte> data,
               consumer* sink = nullptr);

  /// As `send` and `receive`, for an exchange whose `bond` is set: they make a tie, which stands
  /// for `size` bytes. The exchange becomes ready when one is `heard`, and when word comes on one.
  void post_rts(operation& op, request& req, int rank, std::size_t size);
  void post_receive(operation& op, request& req, int rank, std::size_t size);

  /// These set `confirmed`, `stamp` and `vouched` at the other end of a tie.
  void send_ready(const request& req) { send_agreement(req, frame_type::ready, 0); }
  void send_timestamp(const request& req, std::uint64_t timestamp) {
    send_agreement(req, frame_type::timestamp, timestamp);
  }
  void send_done(const request& req) { send_agreement(req, frame_type::done, 0); }

  /// Takes a `binding` exchange out of its lane's reach. From now on it fails only by `fail`, by
  /// word from one of its ties, by the loss of one, or by an `abort` of the lane's root.
  void commit(operation& op);

  /// Call after a collective's first sends: if none was to the next rank, sends it the signature.
  void send_check(operation& op);

  /// Asks the ranks not heard from whether they have started the collective.
  void query_status(operation& op);

  /// The ranks that `x` is waiting for: those not known to have started it, if there are any.
  std::vector<int> awaited(operation& op) const;

  /// Ends `x` with `cause`, here and on the other ranks. A send that is too far gone succeeds.
  void fail(operation& op, const error& cause);

  /// Ends a collective whose transfers are all done. A send or receive ends by itself.
  void finish(operation& op);

  /// Ends an exchange that has ties, as a success.
  void finish_offloaded(operation& op);

  /// Whether a failure or a leaving has reached more than one call could visit. The rest hear of it
  /// from `sweep`, a slice at a time, and until then are as if the news were still on its way.
  bool is_behind() const noexcept { return behind_; }
  void sweep();

  /// Gives `l` that news now, so that what begins on it next fails at once. Its lines may lag.
  void bring_up_to_date(context& ctx);

  /// Fails `x` now if a sweep is about to.
  void bring_up_to_date(operation& op);

  /// Ends the loan, if `t` is a send that has one. Returns false if it has been read to the end.
  bool cancel_exposure(request& req) noexcept;

  /// Whether any receive has a loan to read; and reading a slice of one.
  bool has_remote_reads() const noexcept { return !remote_reads_.empty(); }
  void read_remote();

  /// Any thread may read it.
  const traffic& totals() const noexcept { return traffic_; }

  bool has_ready() const noexcept { return !ready_.empty(); }
  operation& take_ready() noexcept {
    operation& op = ready_.front();
    ready_.pop_front();
    return op;
  }
  void make_ready(operation& op) noexcept {
    if (!is_linked<in_queue>(op)) ready_.push_back(op);
  }

  /// The peers that have got frames since `outgoing` last gave them none. The caller clears it.
  std::vector<int>& new_writers() noexcept { return new_writers_; }
  bool has_writers() const noexcept { return writers_ > 0; }
  bool has_output() const noexcept;

  /// Marks the notices queued so far for `ranks`, and later tells whether they have all gone.
  control_mark mark_controls(const group& ranks) const;
  bool has_sent(const control_mark& mark) const noexcept;

  /// Whether a success here depends on a frame that has yet to be written to `peer`, or on any of
  /// the last `bytes` that were.
  bool relies_on_last(int peer, std::uint64_t bytes) const noexcept {
    const peer_state& p = of(peer);
    return !p.gone && (p.relies_on_queue || bytes > p.out.bytes_written() - p.needed_bytes);
  }

  /// A success here depends on all that has been written to `peer`; or on all that is queued, too.
  void rely_on_written(int peer) noexcept { of(peer).needed_bytes = of(peer).out.bytes_written(); }
  void rely_on_queued(int peer) noexcept {
    rely_on_written(peer);
    of(peer).relies_on_queue = !of(peer).out.empty();
  }

  /// Whether it has used any link's rings itself since this was last asked.
  bool take_ring_use() noexcept { return std::exchange(used_rings_, false); }

  /// Whether any group has been aborted since this was last asked.
  bool take_aborts() noexcept { return std::exchange(aborted_group_, false); }

  /// Whether it keeps lanes that it has left, until it hears that the others have opened them.
  bool awaits_openings() const noexcept { return of(rank_).quota_used > 0; }

  /// How many things it holds: lanes, lines, names, unmatched frames, tickets and failed ranges.
  std::size_t held_entries() const noexcept;

  std::size_t outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) override;
  void committed(int peer, std::size_t bytes) noexcept override { of(peer).out.commit(bytes); }
  void written(int peer, std::size_t bytes) override;
  std::byte* receive_buffer(int peer, const link::frame_head& raw) override;
  bool received(int peer, const link::frame_head& raw, const std::byte* payload) override;
  void stalled(int peer) noexcept override;
  void disconnected(int peer, const core::disconnection& end) override;

 private:
  friend class fast_path;

  struct peer_state {
    /// Whether a frame can skip the outbox.
    bool can_write_now(std::size_t length) noexcept {
      return rings != nullptr && length <= max_payload && !gone && out.nothing_urgent() &&
             rings->out.has_room(length);
    }

    link::remote_memory* remote() const noexcept {
      return rings != nullptr ? rings->remote : nullptr;
    }

    send_queue out;
    bool writing = false;    // It is among the link's writers.
    bool gone = false;       // Its link has ended,
    bool has_ended = false;  // and it is certainly not going on elsewhere.
    std::string why_gone;
    std::map<int, std::string> lost_by;  // The peers that cannot reach it, and their reasons.
    std::size_t max_payload = 0;
    link::ring_pair* rings = nullptr;
    std::uint64_t needed_bytes = 0;
    bool relies_on_queue = false;
    errc loss = errc::peer_lost;  // What the end of its link is to be reported as.

    std::size_t credit = 0;      // What we may still send unasked.
    std::size_t spent = 0;       // What it has sent unasked, less the credit that we have returned.
    std::size_t freed = 0;       // The part of that which we could return.
    std::size_t quota_used = 0;  // Ours counts the lanes that we have left before all opened them.

    std::uint64_t last_context_id = 0;
    std::unordered_map<std::uint64_t, context*> contexts;  // By its name for them.
    context* recent = nullptr;

    std::uint64_t last_rts_sent = 0;                        // Of our offers,
    std::uint64_t last_rts_received = 0;                    // and of its.
    std::unordered_map<std::uint64_t, request*> sending;    // By our ticket.
    std::unordered_map<std::uint64_t, request*> receiving;  // By its ticket.
    std::unordered_map<std::uint64_t, unexpected_frame*>
        unexpected_rts;  // Unmatched, by its ticket.

    std::uint64_t last_stream_opened = 0;                // The ticket of our latest line,
    std::uint64_t last_stream_received = 0;              // and of its.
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
    return of(peer).gone || ctx.of(peer).left;
  }

  /// Null if this rank has no more interest in it.
  context* find_context(int peer, std::uint64_t id) noexcept {
    peer_state& p = of(peer);
    if (p.recent != nullptr && p.recent->of(peer).id == id) return p.recent;
    const auto found = p.contexts.find(id);
    return found == p.contexts.end() ? nullptr : p.recent = found->second;
  }

  // node.cpp: starting and ending things here.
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

  // loans.cpp: messages that are read where they lie.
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

  // sweeps.cpp: carrying a lane's state to all that it holds.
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

  // ties.cpp
  void send_agreement(const request& req, frame_type type, std::uint64_t timestamp);
  bool on_agreement(int peer, const header& head);
  static std::vector<int> awaited_in_agreement(const operation& op);
  void abort_committed(context& ctx, const error& cause);
  void fail_committed(context& root, int lost_peer);

  // lanes.cpp: the tree of lanes.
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
  void close_from(context& ctx, int peer);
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

  // lines.cpp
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
  sweep_list<context, in_mesh> contexts_;  // Its sweep tells them of lost peers.
  list<context, in_queue> collectable_;    // Those that may be due to go.
  list<stream, in_mesh> streams_;
  list<unexpected_frame, in_mesh> unexpected_;
  list<stream, in_delayed_acks> delayed_acks_;
  std::uint64_t last_acceptor_ = 0;
  context* world_ = nullptr;
  std::vector<int> lost_peers_;  // By this rank or another, in the order in which it has heard.
  peer_set suspects_;
  list<context, in_sweep> fresh_;    // The sweeps that the current call has begun, newest first,
  list<context, in_sweep> backlog_;  // and those that earlier calls have left.
  list<mesh::outgoing, in_queue> dropped_;  // Frames for lost peers.
  bool sweeping_ = false;
  bool behind_ = false;
  list<operation, in_queue> ready_;
  list<request, in_queue> remote_reads_;
  traffic traffic_;
  std::vector<int> new_writers_;
  std::size_t writers_ = 0;  // How many peers are `writing`.
  bool used_rings_ = false;
  bool aborted_group_ = false;
  std::size_t unfreed_ = 0;  // Our own records, when shedding last failed to free enough.
};

/// The payload of a notice that says why.
inline std::string encoded(const error& cause) { return core::encoder().put(cause).bytes(); }

}  // namespace convene::mesh
