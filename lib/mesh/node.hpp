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
#include "mesh/lane.hpp"
#include "mesh/outbox.hpp"

namespace convene::mesh {

/// How much a node keeps for each peer that is ahead of it.
struct limits {
  static limits for_size(int size) noexcept;

  std::size_t bytes = 0;    ///< Of unasked messages, on the way or unmatched. Senders keep to it.
  std::size_t records = 0;  ///< Past it, the lanes that hold most of them break.
  int slice = 256;  ///< How many operations, lines or lanes one call visits when many fail at once.
};

/// A point in the stream of notices to some peers.
using notice_mark = std::vector<std::pair<int, std::uint64_t>>;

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
class node final : public link::endpoint {
 public:
  node(int rank, int size, const limits& most, core::pool& memory);
  node(const node&) = delete;
  node& operator=(const node&) = delete;
  ~node();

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
  lane& world() const noexcept { return *world_; }

  /// Opens a lane of `parent`, which is less than `lane::max_depth` deep if it is a plain one.
  lane& open(lane& parent, lane_id id);

  /// Gives the lane of a split its members, in rank order. They all do the same.
  void narrow(lane& l, std::vector<int> peers);

  /// Breaks `l` and its plain lanes, on every rank. An `aborted` also names any loss that this rank
  /// knows of, since it may reach the others first.
  void abort(lane& l, const error& cause);

  /// Breaks only `l`, on every rank, as a mismatch does.
  void break_off(lane& l, const error& cause) { break_lane(l, cause); }

  /// Tells the others that this rank will start nothing more on `l`. Its exchanges have ended.
  void leave(lane& l);

  /// Gives the collective the lane's next number. It may fail at once, and does so on every
  /// rank if it is `refused`.
  void begin_collective(exchange& x, lane& l, const signature& sig, const error& refused = {});

  /// For one send or receive with `rank`. It may fail at once.
  void begin_point_to_point(exchange& x, lane& l, const signature& sig, int rank,
                            std::uint32_t tag);

  /// The same, on a line that has not ended. End `x` before hanging up.
  void begin_on_line(exchange& x, line& w, const signature& sig);

  /// Opens a line to `rank`, which may have ended already. Every line that one of these gives is
  /// the caller's until `hang_up`, even past the end of its lane.
  line& dial(lane& l, int rank, const topic& subject);

  /// A line that also ends when `trunk` does. It is answered by `answer_branch`, which gives the
  /// oldest, or null. Both require that the trunk still has its lane.
  line& dial_branch(line& trunk);
  line* answer_branch(line& trunk);

  /// Answers the oldest line on `subject` from `rank` or `any_peer`, now or when one comes.
  /// Listeners are served in order. Call `stop_listening` before `ear` goes.
  void listen(listener& ear, lane& l, int rank, const topic& subject);
  static void stop_listening(listener& ear, lane& l) noexcept;

  /// Copies a note of at most `max_note` bytes, which takes no credit: the protocol on the
  /// line has to bound them. It is dropped if the line has ended.
  void tell(line& w, std::string_view note, std::uint64_t label = 0);
  std::size_t max_note(const line& w) const noexcept { return of(w.peer).max_payload; }
  void drop_note(line& w);

  /// The same for a note that does, on a line that has not ended and `can_afford` it.
  void tell_within_budget(line& w, std::string_view note, std::uint64_t label);
  bool can_afford(const line& w, std::size_t size) const noexcept {
    return size <= max_note(w) && charge_for(size) <= of(w.peer).credit;
  }

  /// Whether the notes so far have been written, and it has not ended.
  bool is_flushed(const line& w) const noexcept {
    const peer_state& p = of(w.peer);
    return !w.ended && !p.gone && p.out.notices_gone() == p.out.notices_queued();
  }
  void watch_flush(line& w, flush_watch& watch) noexcept;

  /// Adds one to the `receipts` at the other end: once there are `batch` to add, or at
  /// `send_receipts`.
  void acknowledge(line& w, std::uint64_t batch);
  bool owes_receipts() const noexcept { return !in_debt_.empty(); }
  void send_receipts();

  /// With no cause, the peer's end becomes `finished`.
  void hang_up(line& w, const error& cause);

  /// Agrees on who of `parent` goes on, and returns the lane that is then narrowed to them.
  lane& begin_shrink(exchange& x, lane& parent, bool needs_quorum);

  /// Call when that has failed, before leaving `parent`. The next call may go on with `l`.
  void put_away_shrink(lane& l);

  /// `x` ends, without failing, once `l` `ends_watches`.
  void watch(exchange& x, lane& l);

  /// The k-th send to a rank in an exchange meets that rank's k-th receive from here, which has the
  /// same size. These do nothing once `x` has failed.
  void send(exchange& x, transfer& t, int rank, std::span<const std::byte> data);
  void receive(exchange& x, transfer& t, int rank, std::span<std::byte> data,
               consumer* sink = nullptr);

  /// As `send` and `receive`, for an exchange whose `bond` is set: they make a tie, which stands
  /// for `size` bytes. The exchange becomes ready when one is `heard`, and when word comes on one.
  void announce(exchange& x, transfer& t, int rank, std::size_t size);
  void expect(exchange& x, transfer& t, int rank, std::size_t size);

  /// These set `confirmed`, `stamp` and `vouched` at the other end of a tie.
  void confirm(const transfer& tie) { send_word(tie, frame_type::confirm, 0); }
  void send_stamp(const transfer& tie, std::uint64_t stamp) {
    send_word(tie, frame_type::stamp, stamp);
  }
  void vouch(const transfer& tie) { send_word(tie, frame_type::vouch, 0); }

  /// Takes a `binding` exchange out of its lane's reach. From now on it fails only by `fail`, by
  /// word from one of its ties, by the loss of one, or by an `abort` of the lane's root.
  void commit(exchange& x);

  /// Call after a collective's first sends: if none was to the next rank, sends it the signature.
  void close_ring(exchange& x);

  /// Asks the ranks not heard from whether they have started the collective.
  void probe(exchange& x);

  /// The ranks that `x` is waiting for: those not known to have started it, if there are any.
  std::vector<int> awaited(exchange& x) const;

  /// Ends `x` with `cause`, here and on the other ranks. A send that is too far gone succeeds.
  void fail(exchange& x, const error& cause);

  /// Ends a collective whose transfers are all done. A send or receive ends by itself.
  void finish(exchange& x);

  /// Ends an exchange that has ties, as a success.
  void untie(exchange& x);

  /// Whether a failure or a leaving has reached more than one call could visit. The rest hear of it
  /// from `sweep`, a slice at a time, and until then are as if the news were still on its way.
  bool is_behind() const noexcept { return behind_; }
  void sweep();

  /// Gives `l` that news now, so that what begins on it next fails at once. Its lines may lag.
  void bring_up_to_date(lane& l);

  /// Fails `x` now if a sweep is about to.
  void bring_up_to_date(exchange& x);

  /// Ends the loan, if `t` is a send that has one. Returns false if it has been read to the end.
  bool recall(transfer& t) noexcept;

  /// Whether any receive has a loan to read; and reading a slice of one.
  bool has_loans() const noexcept { return !borrowing_.empty(); }
  void read_loan();

  /// Any thread may read it.
  const traffic& totals() const noexcept { return traffic_; }

  bool has_ready() const noexcept { return !ready_.empty(); }
  exchange& take_ready() noexcept {
    exchange& x = ready_.front();
    ready_.pop_front();
    return x;
  }
  void make_ready(exchange& x) noexcept {
    if (!is_linked<in_queue>(x)) ready_.push_back(x);
  }

  /// The peers that have got frames since `outgoing` last gave them none. The caller clears it.
  std::vector<int>& new_writers() noexcept { return new_writers_; }
  bool has_writers() const noexcept { return writers_ > 0; }
  bool has_output() const noexcept;

  /// Marks the notices queued so far for `ranks`, and later tells whether they have all gone.
  notice_mark mark_notices(const group& ranks) const;
  bool has_sent(const notice_mark& mark) const noexcept;

  /// Whether a success here depends on a frame that has yet to be written to `peer`, or on any of
  /// the last `bytes` that were.
  bool relies_on_last(int peer, std::uint64_t bytes) const noexcept {
    const peer_state& p = of(peer);
    return !p.gone && (p.relies_on_outbox || bytes > p.out.bytes_written() - p.needed_bytes);
  }

  /// A success here depends on all that has been written to `peer`; or on all that is queued, too.
  void rely_on_written(int peer) noexcept { of(peer).needed_bytes = of(peer).out.bytes_written(); }
  void rely_on_queued(int peer) noexcept {
    rely_on_written(peer);
    of(peer).relies_on_outbox = !of(peer).out.empty();
  }

  /// Whether it has used any link's rings itself since this was last asked.
  bool take_ring_use() noexcept { return std::exchange(used_rings_, false); }

  /// Whether any group has been aborted since this was last asked.
  bool take_aborts() noexcept { return std::exchange(aborted_group_, false); }

  /// Whether it keeps lanes that it has left, until it hears that the others have opened them.
  bool awaits_openings() const noexcept { return of(rank_).records > 0; }

  /// How many things it holds: lanes, lines, names, unmatched frames, tickets and failed ranges.
  std::size_t records() const noexcept;

  std::size_t outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) override;
  void committed(int peer, std::size_t bytes) noexcept override { of(peer).out.commit(bytes); }
  void written(int peer, std::size_t bytes) override;
  std::byte* landing(int peer, const link::frame_head& raw) override;
  bool received(int peer, const link::frame_head& raw, const std::byte* payload) override;
  void stalled(int peer) noexcept override;
  void disconnected(int peer, const core::disconnection& end) override;

 private:
  friend class short_path;

  struct peer_state {
    /// Whether a frame can skip the outbox.
    bool can_write_now(std::size_t length) noexcept {
      return rings != nullptr && length <= max_payload && !gone && out.nothing_urgent() &&
             rings->out.has_room(length);
    }

    link::loan_desk* loans() const noexcept { return rings != nullptr ? rings->loans : nullptr; }

    outbox out;
    bool writing = false;    // It is among the link's writers.
    bool gone = false;       // Its link has ended,
    bool has_ended = false;  // and it is certainly not going on elsewhere.
    std::string why_gone;
    std::map<int, std::string> lost_by;  // The peers that cannot reach it, and their reasons.
    std::size_t max_payload = 0;
    link::ring_pair* rings = nullptr;
    std::uint64_t needed_bytes = 0;
    bool relies_on_outbox = false;
    errc loss = errc::peer_lost;  // What the end of its link is to be reported as.

    std::size_t credit = 0;   // What we may still send unasked.
    std::size_t spent = 0;    // What it has sent unasked, less the credit that we have returned.
    std::size_t freed = 0;    // The part of that which we could return.
    std::size_t records = 0;  // Ours counts the lanes that we have left before all opened them.

    std::uint64_t last_name = 0;
    std::unordered_map<std::uint64_t, lane*> lanes;  // By its name for them.
    lane* recent = nullptr;

    std::uint64_t last_ticket = 0;                           // Of our offers,
    std::uint64_t last_offer = 0;                            // and of its.
    std::unordered_map<std::uint64_t, transfer*> sending;    // By our ticket.
    std::unordered_map<std::uint64_t, transfer*> receiving;  // By its ticket.
    std::unordered_map<std::uint64_t, arrival*> offers;      // Unmatched, by its ticket.

    std::uint64_t last_dial = 0;                     // The ticket of our latest line,
    std::uint64_t last_call = 0;                     // and of its.
    std::unordered_map<std::uint64_t, line*> lines;  // By key.
    list<flush_watch, in_queue> flush_watches;
  };

  /// A frame addressed to an operation, whether it has just come or has been waiting.
  struct incoming {
    int peer;
    const header& head;
    std::uint64_t size;
    const std::byte* payload;
    const error& withdrawn;
  };

  peer_state& of(int peer) noexcept { return peers_[static_cast<std::size_t>(peer)]; }
  const peer_state& of(int peer) const noexcept { return peers_[static_cast<std::size_t>(peer)]; }
  bool is_absent(const lane& l, int peer) const noexcept {
    return of(peer).gone || l.of(peer).left;
  }

  /// Null if this rank has no more interest in it.
  lane* named_by(int peer, std::uint64_t name) noexcept {
    peer_state& p = of(peer);
    if (p.recent != nullptr && p.recent->of(peer).name == name) return p.recent;
    const auto found = p.lanes.find(name);
    return found == p.lanes.end() ? nullptr : p.recent = found->second;
  }

  // node.cpp: starting and ending things here.
  void make_world();
  bool write_now(peer_state& p, const header& head, const std::byte* payload) noexcept;
  static void track(exchange& x, transfer& t, int peer, std::size_t size, transfer::phase state);
  static void make_offer(const exchange& x, transfer& t, peer_state& p) noexcept;
  void complete(transfer& t);
  void want_write(int peer);
  void notify(int peer, header head, std::string_view payload = {});
  void notify_all(const lane& l, header head, std::string_view payload = {});
  void frame_sent(transfer& t);

  // matching.cpp: frames that come in.
  bool dispatch(int peer, const header& head, const std::byte* payload);
  bool route(const incoming& frame);
  bool inspect(exchange& x, int peer, const header& head);
  void adopt_early(exchange& x, lane& l);
  void report_progress(const lane& l, int peer);
  void accept(inbox& box, const incoming& frame);
  void match(transfer& t, const incoming& frame);
  void match_arrival(transfer& t, arrival& waiting);
  void grant(transfer& t);
  void absorb(transfer& t, std::span<const std::byte> bytes);
  void park(list<arrival, in_queue>& queue, const incoming& frame);
  void release(arrival& waiting) noexcept;
  void discard_all(list<arrival, in_queue>& queue);
  void free_budget(int peer, const header& head);
  bool on_grant(int peer, const header& head);
  bool on_data(int peer, const header& head, const std::byte* payload);

  // loans.cpp: messages that are read where they lie.
  static bool lend(peer_state& p, const exchange& x, std::span<const std::byte> data) noexcept;
  bool borrow(transfer& t);
  bool on_returned(int peer, const header& head);

  // failure.cpp: things that go wrong, here or elsewhere.
  void abandon(exchange& x, const error& cause, bool tell);
  void withdraw(transfer& t, const error& cause, bool tell);
  void withdraw_send(transfer& t, const error& cause, bool tell);
  void fail_collectives(lane& l, std::uint64_t first, std::uint64_t end, const error& cause,
                        bool tell);
  void tell_failed(lane& l, std::uint64_t first, std::uint64_t end, const error& cause);
  void tell_broken(const lane& l);
  void break_lane(lane& l, const error& cause, bool tell = true);
  void seal(lane& l, const error& cause, bool tell = true);
  void forget_early(lane& l, std::uint64_t first, std::uint64_t end);
  void strand(exchange& x, int peer);
  bool on_notice(int peer, const header& head, const std::byte* payload, const error& cause);
  void on_given_up(int peer, const header& head, const error& cause);

  // losses.cpp: links that have ended.
  error absence(const lane& l, int peer) const;
  error loss_of(const lane& l, int peer) const;
  void report_unreachable(int peer);
  bool on_unreachable(int witness, const header& head, const std::byte* payload);
  void spread_loss(int peer);
  void hear_of_losses(lane& l);

  // sweeps.cpp: carrying a lane's state to all that it holds.
  void sweep_operations(lane& l);
  void sweep_children(lane& l);
  void begin_sweep(lane& l);
  void run_sweeps(bool with_backlog);
  bool step_backlog();
  bool step(lane& l);
  void fail_next_collective(lane& l);
  void check_point_to_point(exchange& x);
  bool discard_next_arrival(lane& l);
  void finish_sweeps();

  // ties.cpp
  void send_word(const transfer& tie, frame_type type, std::uint64_t stamp);
  bool on_word(int peer, const header& head);
  static std::vector<int> awaited_ties(const exchange& x);
  void break_commitment(lane& l, const error& cause);
  void fail_committed(lane& root, int lost_peer);

  // lanes.cpp: the tree of lanes.
  lane& make_lane(lane* parent, lane_id id);
  lane& make_orphan(const lane& parent, lane_id id, const error& cause);
  lane& next_opening(lane& parent, lane_id id, int peer);
  void learn_name(lane& l, int peer, std::uint64_t name);
  void forget_name(lane& l, int peer) noexcept;
  void stop_awaiting(lane& l, int peer);
  bool on_open(int peer, const header& head);
  void shut_out(lane& l, int peer);
  void activate(lane& l);
  void on_leave(lane& l, int peer, std::uint64_t started);
  void close_from(lane& l, int peer);
  void inherit(lane& child);
  void inherit_departures(lane& child);
  void orphan(lane& child);
  void drop_unopened(lane& parent, lane_id id);
  void destroy(lane& l);
  void reconsider(lane& l) noexcept {
    if (!is_linked<in_queue>(l)) untidy_.push_back(l);
  }
  void tidy_lanes();
  void retire_matched(lane& parent, lane_id id);

  // lines.cpp
  line& make_line(lane& l, int peer, const topic& subject);
  void learn_key(line& w, std::uint64_t key);
  line* find_line(int peer, std::uint64_t key) noexcept;
  void hold(line& w);
  error why_silent(const listener& ear, const lane& l) const;
  void cut(line& w, const error& cause);
  void check_line(line& w);
  void fail_next_listener(lane& l);
  void forget_line(line& w);
  void detach(line& w, const error& cause);
  void destroy(line& w);
  bool on_dial(int peer, const header& head);
  void on_note(const incoming& frame);
  void end_flush_watches(peer_state& p) noexcept;
  void wake_users(line& w) noexcept;
  void send_receipt(line& w);
  void on_receipt(int peer, const header& head) noexcept;
  void on_hang_up(int peer, const header& head, const error& cause);

  // shrinking.cpp
  lane& open_shrink(lane& parent, bool needs_quorum);
  void announce_shrink(shrink_state& s);
  void on_shrink_notice(lane& parent, int peer, const header& head, const error& cause);
  bool on_shrink_frame(lane& l, int peer, const header& head, const std::byte* payload,
                       const error& cause);
  void conclude_shrink(lane& l);
  link_state links_in(const lane& l) const;
  void send_vote(lane& l);
  void advance_shrink(lane& l);

  // limits.cpp
  bool shed(int peer);
  void shed_own();
  void bound_notices(lane& l, int peer);

  int rank_;
  int size_;
  limits limits_;
  core::pool& pool_;
  std::vector<peer_state> peers_;
  sweep_list<lane, in_mesh> lanes_;  // Its sweep tells them of lost peers.
  list<lane, in_queue> untidy_;      // Those that may be due to go.
  list<line, in_mesh> lines_;
  list<arrival, in_mesh> arrivals_;
  list<line, in_debt> in_debt_;
  std::uint64_t last_listener_ = 0;
  lane* world_ = nullptr;
  std::vector<int> lost_peers_;  // By this rank or another, in the order in which it has heard.
  peer_set suspects_;
  list<lane, in_sweep> fresh_;    // The sweeps that the current call has begun, newest first,
  list<lane, in_sweep> backlog_;  // and those that earlier calls have left.
  list<mesh::outgoing, in_queue> dropped_;  // Frames for lost peers.
  bool sweeping_ = false;
  bool behind_ = false;
  list<exchange, in_queue> ready_;
  list<transfer, in_queue> borrowing_;
  traffic traffic_;
  std::vector<int> new_writers_;
  std::size_t writers_ = 0;  // How many peers are `writing`.
  bool used_rings_ = false;
  bool aborted_group_ = false;
  std::size_t unshed_ = 0;  // Our own records, when shedding last failed to free enough.
};

/// The payload of a notice that says why.
inline std::string encoded(const error& cause) { return core::encoder().put(cause).bytes(); }

}  // namespace convene::mesh
