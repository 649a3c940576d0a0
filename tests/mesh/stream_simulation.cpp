// Ranks that open, use and close streams at random. An end looks at its stream only once the
// protocol has made it ready, so a missed wake-up counts as a wait without end.

#include <deque>
#include <functional>
#include <list>

#include <catch2/catch_test_macros.hpp>

#include "mesh/network.hpp"
#include "mesh/simulation.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using mesh::stream_mode;

// clang-format off
enum class event {
  accepted_at_once, accepted_later, accept_cancelled, accept_failed, object_forgotten,
  simultaneous_open, closed_half_open, substream_accepted, parent_ended, small_message,
  large_message, inlines_past_finish, inlines_past_failure, inlines_past_leave, context_ended,
  peer_lost, count
};
// clang-format on
using event_counts = std::map<event, long>;

constexpr std::size_t lanes_in_use = 3;

/// An operation that runs `wake` when the protocol makes it runnable.
struct waiter : mesh::operation {
  std::function<void()> wake;
};

struct message_op : waiter {
  std::string data;
  std::size_t count = 0;  // Of those that have succeeded.
};

/// One end of a stream, whether or not its rank has claimed it yet.
struct stream_end : waiter {
  std::uint64_t id = 0;
  int rank = 0;
  std::size_t lane = 0;
  mesh::stream_topic topic;
  stream_end* other = nullptr;
  stream_end* parent = nullptr;
  std::deque<stream_end*> substreams;  // Those that it has yet to accept.

  mesh::stream* stream = nullptr;
  std::uint64_t stream_id = 0;
  bool awake = true;
  bool saw_end = false;
  std::optional<error> closed;
  std::size_t sent = 0;
  std::size_t read = 0;
  message_op out;
  message_op in;
};

struct accept_op : waiter {
  bool wants(const stream_end& e) const {
    return e.rank == rank && e.lane == lane && e.topic == acceptor.topic &&
           (acceptor.peer == mesh::any_peer || acceptor.peer == e.other->rank);
  }

  int rank = 0;
  std::size_t lane = 0;
  mesh::stream_acceptor acceptor;
};

/// The `index`-th inline or ordinary message from `e`.
std::string payload_of(const stream_end& e, std::size_t index, std::size_t most) {
  const std::uint64_t hash = mix(mix(e.id) + index);
  std::string text(hash % ((most >> (hash >> 60U) % 8) + 1), 0);
  for (std::size_t i = 0; i < text.size(); ++i)
    text[i] = static_cast<char>((hash >> i % 8 * 8) + i / 8);
  return text;
}

class stream_simulation {
 public:
  stream_simulation(std::uint64_t seed, fault injected, event_counts& seen)
      : dice_(seed),
        fault_(injected),
        seen_(seen),
        size_(2 + dice_.rank(2)),
        net_(dice_, size_, {.bytes = 4096, .quota = 4096}) {
    for (int rank = 0; rank < size_; ++rank) lanes_[{rank, 0}] = &net_.protocol_of(rank).world();
  }

  ~stream_simulation() {
    for (stream_end& e : ends_) {
      if (e.stream != nullptr) close_end(e, {});
    }
  }

  void run() {
    const std::size_t baseline = lanes_in_use * net_.protocol_of(0).held_entries();
    const std::size_t when = dice_.below(300);
    run_until_quiet(
        dice_, size_,
        [&](std::size_t step) {
          if (step == when || (step > when && dice_.one_in(300))) inject(dice_.rank(size_));
        },
        [this](int rank) { return act(rank); }, [this] { return step_all(); });
    check_that_nobody_waits_in_vain();

    while (!accepts_.empty()) remove_accept(accepts_.front());
    for (int rank = 0; rank < size_; ++rank) accept_everything(rank);
    for (stream_end& e : ends_) {
      if (e.stream != nullptr) close_end(e, {});
    }
    while (step_all()) continue;
    for (const auto& [where, ctx] : lanes_) {
      if (ctx == nullptr || net_.is_dead(where.first)) continue;
      require(ctx->streams.empty() && ctx->accept_queues.empty(), "no stream outlives its use");
      require(fault_ != fault::none || net_.protocol_of(where.first).held_entries() == baseline,
              "streams leave no state");
    }
    for (const auto& entry : lanes_) leave(entry.first.first, entry.first.second);
    while (step_all()) continue;
    net_.check_that_nothing_remains();
  }

 private:
  static constexpr std::size_t largest_message = 3000;

  void count(event what, bool happened = true) { seen_[what] += happened ? 1 : 0; }

  /// Opens the lane if need be. Null if the rank has left it, or left the world before opening it.
  mesh::context* lane_of(int rank, std::size_t lane) {
    const auto [entry, is_new] = lanes_.try_emplace({rank, lane});
    if (mesh::context* world = is_new ? lanes_.at({rank, 0}) : nullptr)
      entry->second = &net_.protocol_of(rank).contexts.open(*world, {.internal = lane == 2});
    return entry->second;
  }

  void inject(int rank) {
    if (net_.is_dead(rank) || fault_ == fault::none) return;
    const std::size_t lane = dice_.below(lanes_in_use);
    if (fault_ == fault::death) net_.kill(rank);
    if (fault_ == fault::early_leave) leave(rank, lane);
    if (mesh::context* ctx = fault_ == fault::abort ? lane_of(rank, lane) : nullptr) {
      for (std::size_t i = 0; i < lanes_in_use; ++i) aborted_[i] |= lane == 0 || i == lane;
      net_.protocol_of(rank).failures.abort(*ctx, error(errc::aborted));
    }
    wake_up(rank);
  }

  void leave(int rank, std::size_t lane) {
    mesh::context* const ctx = lane_of(rank, lane);
    if (ctx == nullptr) return;
    for (stream_end& e : ends_) {
      if (e.rank == rank && e.lane == lane) cancel_messages(e);
    }
    for (auto it = accepts_.begin(); it != accepts_.end();) {
      if (accept_op& a = *it++; a.rank == rank && a.lane == lane) remove_accept(a);
    }
    lanes_[{rank, lane}] = nullptr;
    net_.protocol_of(rank).contexts.leave(*ctx);
  }

  bool has_left(int rank, std::size_t lane) const {
    const auto found = lanes_.find({rank, lane});
    return found == lanes_.end() ? has_left(rank, 0) : found->second == nullptr;
  }

  bool is_out(int rank, std::size_t lane) const {
    return net_.is_dead(rank) || has_left(rank, lane) || aborted_[lane];
  }

  bool has_fault(const stream_end& e) const {
    return is_out(e.rank, e.lane) || is_out(e.other->rank, e.lane);
  }

  void wake_up(int rank) {
    mesh::protocol& protocol = net_.protocol_of(rank);
    while (protocol.operations.has_runnable())
      std::function(static_cast<waiter&>(protocol.operations.take_runnable()).wake)();
  }

  bool act(int rank) {
    if (net_.is_dead(rank)) return false;
    const int peer = dice_.rank(size_);
    bool progress = moves_ > 0 && dice_.one_in(3);
    if (progress) {
      --moves_;
      dice_.one_in(4) ? open(rank, peer) : use(rank);
    } else {
      progress = dice_.one_in(2) ? net_.write(rank, peer) : net_.read(rank, peer);
    }
    wake_up(rank);
    return progress;
  }

  bool step_all() {
    bool progress = false;
    for (int rank = 0; rank < size_; ++rank) {
      if (net_.is_dead(rank)) continue;
      progress |= net_.serve_all_links(rank);
      wake_up(rank);
    }
    return progress;
  }

  /// Returns the end that is `rank`'s.
  stream_end& make_ends(int rank, int peer, std::size_t lane, const mesh::stream_topic& topic) {
    stream_end& opener = ends_.emplace_back();
    stream_end& target = ends_.emplace_back();
    opener.rank = rank;
    target.rank = peer;
    for (stream_end* e : {&opener, &target}) {
      e->other = e == &opener ? &target : &opener;
      e->id = ends_.size() + (e == &opener ? 0 : 1);
      e->lane = lane;
      e->topic = topic;
      e->wake = [e] { e->awake = true; };
      e->out.wake = [this, e] { end_message(*e, e->out); };
      e->in.wake = [this, e] { end_message(*e, e->in); };
    }
    return opener;
  }

  static void claim(stream_end& e, mesh::stream& s) {
    e.stream = &s;
    e.stream_id = s.address / 2;
    s.user = &e;
  }

  static bool is_unclaimed(const stream_end& e) { return e.stream_id == 0; }

  void open(int rank, int peer) {
    const std::size_t lane = dice_.one_in(2) ? usual_lane_ : dice_.below(lanes_in_use);
    mesh::context* const ctx = lane_of(rank, lane);
    if (ctx == nullptr) return;
    const std::size_t choice = dice_.below(6);
    const mesh::stream_topic topic{choice < 2        ? stream_mode::simultaneous
                                   : dice_.one_in(2) ? stream_mode::queued
                                                     : stream_mode::revocable,
                                   dice_.one_in(5) ? 1U : 0U};
    if (choice >= 4)
      return begin_accept(rank, dice_.one_in(2) ? peer : mesh::any_peer, lane, topic);
    if (topic.mode == stream_mode::simultaneous && peer == rank) return;
    const auto existing = std::ranges::find_if(ends_, [&](const stream_end& e) {
      return topic.mode == stream_mode::simultaneous && is_unclaimed(e) && e.rank == rank &&
             e.other->rank == peer && e.lane == lane && e.topic == topic;
    });
    stream_end& e = existing != ends_.end() ? *existing : make_ends(rank, peer, lane, topic);
    claim(e, net_.protocol_of(rank).streams.open(*ctx, peer, topic));
  }

  void begin_accept(int rank, int peer, std::size_t lane, const mesh::stream_topic& topic) {
    accept_op& a = accepts_.emplace_back();
    a.rank = rank;
    a.lane = lane;
    a.acceptor.user = &a;
    a.acceptor.outlasts_peers = dice_.one_in(2);
    a.wake = [this, &a] {
      count(event::accepted_later, a.acceptor.accepted != nullptr);
      end_accept(a);
    };
    net_.protocol_of(rank).streams.accept(a.acceptor, *lane_of(rank, lane), peer, topic);
    count(event::accepted_at_once, a.acceptor.accepted != nullptr);
    if (a.acceptor.accepted != nullptr || a.acceptor.failure) end_accept(a);
  }

  /// Whether any rank could still open a stream for it.
  bool may_get_stream(const accept_op& a) const {
    if (a.acceptor.peer != mesh::any_peer) return !is_out(a.acceptor.peer, a.lane);
    bool possible = a.acceptor.outlasts_peers && !aborted_[a.lane];
    for (int peer = 0; peer < size_; ++peer) possible |= peer != a.rank && !is_out(peer, a.lane);
    return possible;
  }

  void end_accept(accept_op& a) {
    mesh::stream* const s = a.acceptor.accepted;
    count(event::accept_failed, s == nullptr);
    require(s != nullptr || (a.acceptor.failure && !may_get_stream(a)),
            "an acceptor fails only with cause");
    if (s == nullptr) {
      for (const stream_end& e : ends_) {
        require(!is_unclaimed(e) || !a.wants(e) || e.other->closed || has_fault(e),
                "an acceptor does not fail while a stream is on its way to it");
      }
      return remove_accept(a);
    }
    for (stream_end& e : ends_) {
      if (!is_unclaimed(e) || !a.wants(e) || e.other->rank != s->peer) continue;
      if (e.other->stream_id != s->address / 2) {
        require(e.topic.mode == stream_mode::revocable && e.other->closed,
                "streams match in order");
        count(event::object_forgotten);
        e.stream_id = e.other->stream_id;
        continue;
      }
      const auto first =
          std::ranges::find_if(accepts_, [&](auto& other) { return other.wants(e); });
      require(&*first == &a, "acceptors are served in order");
      claim(e, *s);
      return remove_accept(a);
    }
    require(false, "an acceptor gets a stream that was opened for it");
  }

  void remove_accept(accept_op& a) {
    mesh::stream_mux::cancel_accept(a.acceptor, *lane_of(a.rank, a.lane));
    accepts_.remove_if([&a](const accept_op& other) { return &other == &a; });
  }

  void use(int rank) {
    if (!accepts_.empty() && accepts_.front().rank == rank && dice_.one_in(20)) {
      count(event::accept_cancelled);
      return remove_accept(accepts_.front());
    }
    stream_end* chosen = nullptr;
    for (std::size_t held = 0; stream_end & e : ends_) {
      if (e.rank == rank && e.stream != nullptr && dice_.one_in(++held)) chosen = &e;
    }
    if (chosen == nullptr) return;
    stream_end& e = *chosen;
    mesh::protocol& protocol = net_.protocol_of(rank);
    const std::size_t choice = dice_.below(12);
    if (choice == 0) {
      close_end(e, dice_.one_in(2) ? error() : error(errc::cancelled, std::to_string(e.id)));
    } else if (choice == 1 && e.stream->ctx != nullptr && !e.stream->ctx->left()) {
      stream_end& substream = make_ends(rank, e.other->rank, e.lane, {stream_mode::substream});
      substream.parent = &e;
      substream.other->parent = e.other;
      e.other->substreams.push_back(substream.other);
      claim(substream, protocol.streams.open_substream(*e.stream));
    } else if (choice < 4 && e.stream->ctx != nullptr) {
      accept_substream(e);
    } else if (choice < 6 || e.stream->ended || e.stream->ctx->left()) {
      look(e);
    } else if (choice < 8) {
      protocol.inlines.send(*e.stream,
                            payload_of(e, e.sent++, protocol.peers[e.stream->peer].max_payload));
    } else {
      begin_message(e, choice < 10 ? e.out : e.in);
    }
  }

  bool accept_substream(stream_end& parent) {
    mesh::stream* const s = net_.protocol_of(parent.rank).streams.accept_substream(*parent.stream);
    if (s == nullptr) return false;
    require(!parent.substreams.empty() &&
                parent.substreams.front()->other->stream_id == s->address / 2 && s->user == nullptr,
            "substreams match in order");
    count(event::substream_accepted);
    claim(*parent.substreams.front(), *s);
    parent.substreams.pop_front();
    return true;
  }

  void begin_message(stream_end& e, message_op& op) {
    if (op.ctx != nullptr || op.failure) return;
    mesh::protocol& protocol = net_.protocol_of(e.rank);
    op.data = payload_of(&op == &e.out ? e : *e.other, ~op.count, largest_message);
    const auto buffer = std::as_writable_bytes(std::span(op.data));
    protocol.operations.begin_on_stream(op, *e.stream, {.kind = detail::op_kind::send});
    if (&op == &e.out) return protocol.sends.send(op, op.own, e.other->rank, buffer);
    std::ranges::fill(op.data, '?');
    protocol.matching.receive(op, op.own, e.other->rank, buffer);
  }

  void end_message(stream_end& e, message_op& op) {
    if (op.failure) {
      return require(op.failure != errc::mismatch && (e.closed || e.other->closed || has_fault(e)),
                     "a send or receive fails only with cause");
    }
    const std::size_t index = op.count++;
    if (&op == &e.out) return;
    require(op.data == payload_of(*e.other, ~index, largest_message), "messages arrive in order");
    count(op.data.size() > wire::max_payload ? event::large_message : event::small_message);
  }

  void cancel_messages(stream_end& e) {
    for (message_op* op : {&e.out, &e.in})
      net_.protocol_of(e.rank).operations.fail(*op, error(errc::cancelled));
  }

  void close_end(stream_end& e, const error& cause) {
    e.closed = cause;
    count(event::closed_half_open,
          e.topic.mode == stream_mode::simultaneous && is_unclaimed(*e.other));
    cancel_messages(e);
    net_.protocol_of(e.rank).streams.close(*std::exchange(e.stream, nullptr), cause);
  }

  static bool has_lost_parent(const stream_end& e) {
    return e.parent != nullptr &&
           (e.parent->closed || e.parent->other->closed || has_lost_parent(*e.parent));
  }

  void look(stream_end& e) {
    if (!std::exchange(e.awake, false)) return;
    mesh::protocol& protocol = net_.protocol_of(e.rank);
    mesh::stream& s = *e.stream;
    const bool had_inlines = !s.inlines.empty();
    for (; !s.inlines.empty(); protocol.inlines.pop(s)) {
      require(e.read < e.other->sent, "an inline message has been sent");
      require(
          s.first_inline() == payload_of(*e.other, e.read++, protocol.peers[s.peer].max_payload),
          "inline messages arrive in order");
    }
    count(event::simultaneous_open, had_inlines && e.topic.mode == stream_mode::simultaneous);
    e.saw_end = static_cast<bool>(s.ended);
    if (!s.ended) return;
    require(e.other->closed || has_fault(e) || has_lost_parent(e), "a stream ends only with cause");
    const bool has_all = e.read == e.other->sent;
    if (s.finished) {
      require(e.other->closed && !*e.other->closed, "only an orderly close finishes a stream");
      require(has_all, "a finished stream has lost no inline message");
      require(e.in.ctx == nullptr || e.in.count == e.other->out.count, "nor any other message");
      count(event::inlines_past_finish, had_inlines);
    } else if (s.ctx == nullptr) {
      count(event::context_ended);
    } else if (s.peer_closed) {
      require(s.ended.message() == std::to_string(e.other->id), "the cause reaches the peer");
      require(has_all, "inline messages outlast a failure");
      count(event::inlines_past_failure, had_inlines);
    } else if (has_lost_parent(e)) {
      count(event::parent_ended);
    } else if (s.ended == errc::closed) {
      require(has_all, "inline messages outlast their sender's leaving");
      count(event::inlines_past_leave, had_inlines);
    } else {
      require(s.ended == errc::peer_lost && net_.is_dead(e.other->rank), "the cause is the loss");
      count(event::peer_lost);
    }
  }

  /// Call once nothing more can happen.
  void check_that_nobody_waits_in_vain() {
    for (stream_end& e : ends_) {
      if (e.stream == nullptr || net_.is_dead(e.rank)) continue;
      look(e);
      const bool opened_substream = e.parent != nullptr && e.id % 2 == 0;
      const bool over =
          e.other->closed || has_fault(e) ||
          (opened_substream && (e.parent->stream == nullptr || e.parent->stream->ended));
      require(e.saw_end || !over, "every stream learns of its end");
      if (e.saw_end) continue;
      require(e.read == e.other->sent, "every inline message arrives");
      require(
          e.in.ctx == nullptr || (e.other->out.ctx == nullptr && e.other->out.count == e.in.count),
          "a send matches its receive");
      require(e.substreams.empty() || accept_substream(e), "every substream arrives");
    }
    for (const accept_op& a : accepts_) {
      if (net_.is_dead(a.rank)) continue;
      require(may_get_stream(a), "an acceptor that no stream can reach fails");
      for (const stream_end& e : ends_) {
        const bool forgotten = e.topic.mode == stream_mode::revocable && e.other->closed;
        require(!a.wants(e) || !is_unclaimed(e) || forgotten || has_fault(e),
                "a stream reaches its acceptor");
      }
    }
  }

  /// Substreams go with their parents, and closed `object` streams must have gone by themselves.
  void accept_everything(int rank) {
    if (net_.is_dead(rank)) return;
    for (std::size_t lane = 0; lane < lanes_in_use; ++lane) lane_of(rank, lane);
    for (stream_end& e : ends_) {
      if (e.rank != rank || !is_unclaimed(e) || e.parent != nullptr || has_left(rank, e.lane))
        continue;
      if (e.topic.mode == stream_mode::simultaneous) {
        claim(e,
              net_.protocol_of(rank).streams.open(*lane_of(rank, e.lane), e.other->rank, e.topic));
      } else if (e.topic.mode == stream_mode::queued || !e.other->closed || has_fault(e)) {
        begin_accept(rank, e.other->rank, e.lane, e.topic);
        require(accepts_.empty(), "a stream that has come is accepted at once");
      }
    }
  }

  dice dice_;
  fault fault_;
  event_counts& seen_;
  int size_;
  std::size_t moves_ = 40 + dice_.below(200);
  std::size_t usual_lane_ = dice_.below(lanes_in_use);  // So that opens often match.
  network net_;
  std::map<std::pair<int, std::size_t>, mesh::context*> lanes_;
  std::array<bool, lanes_in_use> aborted_{};
  std::list<stream_end> ends_;
  std::list<accept_op> accepts_;
};

TEST_CASE("a lagging sweep of an aborted context keeps its streams in order") {
  event_counts seen;
  CHECK_NOTHROW(stream_simulation(5389, fault::abort, seen).run());
}

TEST_CASE("streams keep their promises in seeded simulations", "[seeded]") {
  constexpr std::array faults{fault::none, fault::abort, fault::early_leave, fault::death};
  event_counts seen;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(seed);
    REQUIRE_NOTHROW(stream_simulation(seed, faults[seed % faults.size()], seen).run());
  }
  for (int what = 0; what < static_cast<int>(event::count); ++what) {
    CAPTURE(what);
    CHECK(seen[static_cast<event>(what)] > 0);
  }
}

}  // namespace
}  // namespace convene::test
