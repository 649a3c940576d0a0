#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "core/pool.hpp"
#include "link/ring.hpp"
#include "link/transport.hpp"
#include "mesh/lane.hpp"
#include "mesh/outbox.hpp"

namespace convene::mesh {

/// One rank's end of the mesh: it matches messages between ranks, bounds what goes unmatched, and
/// spreads the news of failures. It does no I/O, reads no clock and is not thread-safe.
///
/// It never calls its user. When a transfer is done or an exchange fails, the exchange joins the
/// list behind `take_ready`. A failed exchange's transfers have been withdrawn: their buffers are
/// free.
class node final : public link::endpoint {
 public:
  /// How many bytes of unasked messages each peer may have on the way or unmatched here.
  static std::size_t budget_for(int size) noexcept;

  node(int rank, int size, std::size_t budget, core::pool& memory);
  node(const node&) = delete;
  node& operator=(const node&) = delete;
  ~node();

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }

  /// Call for every peer, this rank included, before anything else.
  void set_link(int peer, std::size_t max_payload, link::ring_pair* rings) noexcept {
    of(peer).max_payload = max_payload;
    of(peer).rings = rings;
  }

  /// The lane with that key, which is valid until `leave`. A key is used once.
  lane& open(std::uint64_t key);

  /// Tells the others that this rank will start nothing more on `l`. Its exchanges have ended.
  void leave(lane& l);

  /// Gives the collective the lane's next number. It may fail at once, and does so on every
  /// rank if it is `refused`.
  void begin_collective(exchange& x, lane& l, const signature& sig, const error& refused = {});

  /// For one send or receive with `peer`. It may fail at once.
  void begin_point_to_point(exchange& x, lane& l, const signature& sig, int peer,
                            std::uint32_t tag);

  /// The k-th send to a peer in an exchange meets that peer's k-th receive from here, which has the
  /// same size. These do nothing once `x` has failed.
  void send(exchange& x, transfer& t, int peer, std::span<const std::byte> data);
  void receive(exchange& x, transfer& t, int peer, std::span<std::byte> data,
               consumer* sink = nullptr);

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

  /// Writes the messages of the lane's next collective before it has begun, if all can go into the
  /// rings now: to rank r, `size` bytes at `data + r * stride`. No frame may be read, and nothing
  /// else begun, until `finish_ahead`, or `begin_collective` with `sent_ahead` set.
  bool send_ahead(lane& l, const signature& sig, const std::byte* data, std::size_t size,
                  std::size_t stride) noexcept;

  /// What is at the front of the rings. For each peer whose message is, it sets `payloads[peer]`.
  enum class outlook { all_here, some_missing, something_else };
  outlook look_ahead(const lane& l, const signature& sig, std::size_t size,
                     std::span<const std::byte*> payloads) const noexcept;

  /// After `all_here`: takes the messages, and counts the collective as done.
  void finish_ahead(lane& l, std::size_t size);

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

  /// Whether it has used any link's rings itself since this was last asked.
  bool take_ring_use() noexcept { return std::exchange(used_rings_, false); }

  /// How many lanes, unmatched frames, tickets and failed ranges it holds.
  std::size_t records() const noexcept;

  std::size_t outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) override;
  void written(int peer, std::size_t bytes) override;
  std::byte* landing(int peer, const link::frame_head& raw) override;
  bool received(int peer, const link::frame_head& raw, const std::byte* payload) override;
  void disconnected(int peer, std::string_view why) override;

 private:
  struct peer_state {
    /// Whether a frame can skip the outbox.
    bool can_write_now(std::size_t length) noexcept {
      return rings != nullptr && length <= max_payload && !gone && out.nothing_urgent() &&
             rings->out.has_room(length);
    }

    outbox out;
    bool writing = false;  // It is among the link's writers.
    error gone;
    std::size_t max_payload = 0;
    link::ring_pair* rings = nullptr;

    std::size_t credit = 0;  // What we may still send unasked.
    std::size_t spent = 0;   // What it has sent unasked, less the credit that we have returned.
    std::size_t freed = 0;   // The part of that which we could return.

    std::uint64_t last_ticket = 0;                           // Of our offers,
    std::uint64_t last_offer = 0;                            // and of its.
    std::unordered_map<std::uint64_t, transfer*> sending;    // By our ticket.
    std::unordered_map<std::uint64_t, transfer*> receiving;  // By its ticket.
    std::unordered_map<std::uint64_t, arrival*> offers;      // Unmatched, by its ticket.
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
  int next_rank() const noexcept { return rank_ + 1 == size() ? 0 : rank_ + 1; }
  int previous_rank() const noexcept { return (rank_ == 0 ? size() : rank_) - 1; }

  // node.cpp: starting and ending things here.
  bool write_now(peer_state& p, const header& head, const std::byte* payload) noexcept;
  void track(exchange& x, transfer& t, int peer, std::size_t size, transfer::phase state);
  void complete(transfer& t);
  void want_write(int peer);
  void notify(int peer, const header& head, const error& cause = {});
  void notify_members(lane& l, const header& head, const error& cause = {});
  void frame_sent(transfer& t);

  // matching.cpp: frames that come in.
  bool route(const incoming& frame);
  bool inspect(exchange& x, int peer, const header& head);
  void adopt_early(exchange& x, lane& l);
  void report_progress(const lane& l, int peer);
  void accept(inbox& box, const incoming& frame);
  void match(transfer& t, const incoming& frame);
  void match_arrival(transfer& t, arrival& waiting);
  static void absorb(transfer& t, std::span<const std::byte> bytes);
  void park(list<arrival, in_queue>& queue, const incoming& frame);
  void release(arrival& waiting) noexcept;
  void discard_all(list<arrival, in_queue>& queue);
  void free_budget(int peer, const header& head);
  bool on_grant(int peer, const header& head);
  bool on_data(int peer, const header& head, const std::byte* payload);

  // failure.cpp: things that go wrong, here or elsewhere.
  void abandon(exchange& x, const error& cause, bool tell);
  void withdraw(transfer& t, const error& cause, bool tell);
  void withdraw_send(transfer& t, const error& cause, bool tell);
  void fail_collectives(lane& l, std::uint64_t first, std::uint64_t end, const error& cause,
                        bool tell);
  void fail_point_to_point(lane& l, int peer, const error& cause);
  void break_lane(lane& l, const error& cause, bool tell);
  void forget_arrivals(lane& l);
  void release_if_deserted(lane& l);
  bool is_absent(lane& l, int peer) noexcept { return of(peer).gone || l.of(peer).left; }
  error absence(lane& l, int peer);
  void strand(exchange& x, int peer);
  bool on_notice(int peer, const header& head, const error& cause);
  void on_given_up(int peer, const header& head, const error& cause);
  void on_leave(lane& l, int peer, std::uint64_t started);

  int rank_;
  int size_;
  std::size_t budget_;
  core::pool& pool_;
  std::vector<peer_state> peers_;
  std::unordered_map<std::uint64_t, lane> lanes_;
  lane* last_lane_ = nullptr;
  list<exchange, in_queue> ready_;
  std::vector<int> new_writers_;
  std::size_t writers_ = 0;  // How many peers are `writing`.
  bool used_rings_ = false;
};

}  // namespace convene::mesh
