// Ranks that open, use and hang up lines at random. An end looks at its line only once the node has
// made it ready, so a missed wake-up counts as a wait without end.

#include <functional>
#include <list>

#include <catch2/catch_test_macros.hpp>

#include "mesh/network.hpp"
#include "mesh/simulation.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using mesh::topic_kind;

// clang-format off
enum class sight {
  answered_at_once, answered_later, listener_cancelled, listener_failed, object_forgotten,
  mutual_met, hung_up_half_open, branch_answered, branch_cut, small_message, large_message,
  notes_past_finish, notes_past_failure, notes_past_leave, lane_ended, peer_lost, count
};
// clang-format on
using sightings = std::map<sight, long>;

constexpr std::size_t lanes_with_lines = 3;

/// What the node makes ready.
struct sleeper : mesh::operation {
  std::function<void()> wake;
};

struct parcel : sleeper {
  std::string data;
  std::size_t count = 0;  // Of those that have succeeded.
};

/// One end of a line, whether or not its rank has come to hold it.
struct party : sleeper {
  std::uint64_t id = 0;
  int rank = 0;
  std::size_t lane = 0;
  mesh::stream_topic subject;
  party* other = nullptr;
  party* trunk = nullptr;
  std::deque<party*> branches;  // That it has yet to answer.

  mesh::stream* line = nullptr;
  std::uint64_t ticket = 0;
  bool awake = true;
  bool saw_end = false;
  std::optional<error> hung_up;
  std::size_t told = 0;
  std::size_t read = 0;
  parcel out;
  parcel in;
};

struct attendant : sleeper {
  bool wants(const party& p) const {
    return p.rank == rank && p.lane == lane && p.subject == ear.topic &&
           (ear.peer == mesh::any_peer || ear.peer == p.other->rank);
  }

  int rank = 0;
  std::size_t lane = 0;
  mesh::stream_acceptor ear;
};

/// The `index`-th note or message from `p`.
std::string words_of(const party& p, std::size_t index, std::size_t most) {
  const std::uint64_t hash = mix(mix(p.id) + index);
  std::string text(hash % ((most >> (hash >> 60U) % 8) + 1), 0);
  for (std::size_t i = 0; i < text.size(); ++i)
    text[i] = static_cast<char>((hash >> i % 8 * 8) + i / 8);
  return text;
}

class telephony {
 public:
  telephony(std::uint64_t seed, fault injected, sightings& seen)
      : dice_(seed),
        fault_(injected),
        seen_(seen),
        size_(2 + dice_.rank(2)),
        net_(dice_, size_, {.bytes = 4096, .quota = 4096}) {
    for (int rank = 0; rank < size_; ++rank) lanes_[{rank, 0}] = &net_.node(rank).world();
  }

  ~telephony() {
    for (party& p : parties_) {
      if (p.line != nullptr) hang_up(p, {});
    }
  }

  void run() {
    const std::size_t baseline = lanes_with_lines * net_.node(0).held_entries();
    const std::size_t when = dice_.below(300);
    run_until_quiet(
        dice_, size_,
        [&](std::size_t step) {
          if (step == when || (step > when && dice_.one_in(300))) inject(dice_.rank(size_));
        },
        [this](int rank) { return act(rank); }, [this] { return sweep(); });
    check_that_nobody_waits_in_vain();

    while (!listeners_.empty()) stop(listeners_.front());
    for (int rank = 0; rank < size_; ++rank) answer_everything(rank);
    for (party& p : parties_) {
      if (p.line != nullptr) hang_up(p, {});
    }
    while (sweep()) continue;
    for (const auto& [where, ctx] : lanes_) {
      if (ctx == nullptr || net_.is_dead(where.first)) continue;
      require(ctx->streams.empty() && ctx->accept_queues.empty(), "no line outlives its use");
      require(fault_ != fault::none || net_.node(where.first).held_entries() == baseline,
              "lines leave no state");
    }
    for (const auto& entry : lanes_) leave(entry.first.first, entry.first.second);
    while (sweep()) continue;
    net_.check_that_nothing_remains();
  }

 private:
  static constexpr std::size_t largest_message = 3000;

  void count(sight what, bool happened = true) { seen_[what] += happened ? 1 : 0; }

  /// Opens it if need be. Null if the rank has left it, or the world before it.
  mesh::context* lane_of(int rank, std::size_t lane) {
    const auto [entry, is_new] = lanes_.try_emplace({rank, lane});
    if (mesh::context* world = is_new ? lanes_.at({rank, 0}) : nullptr)
      entry->second = &net_.node(rank).open(*world, {.internal = lane == 2});
    return entry->second;
  }

  void inject(int rank) {
    if (net_.is_dead(rank) || fault_ == fault::none) return;
    const std::size_t lane = dice_.below(lanes_with_lines);
    if (fault_ == fault::death) net_.kill(rank);
    if (fault_ == fault::desertion) leave(rank, lane);
    if (mesh::context* ctx = fault_ == fault::abortion ? lane_of(rank, lane) : nullptr) {
      for (std::size_t i = 0; i < lanes_with_lines; ++i) aborted_[i] |= lane == 0 || i == lane;
      net_.node(rank).abort(*ctx, error(errc::aborted));
    }
    wake_up(rank);
  }

  void leave(int rank, std::size_t lane) {
    mesh::context* const ctx = lane_of(rank, lane);
    if (ctx == nullptr) return;
    for (party& p : parties_) {
      if (p.rank == rank && p.lane == lane) end_transfers(p);
    }
    for (auto it = listeners_.begin(); it != listeners_.end();) {
      if (attendant& o = *it++; o.rank == rank && o.lane == lane) stop(o);
    }
    lanes_[{rank, lane}] = nullptr;
    net_.node(rank).leave(*ctx);
  }

  bool has_left(int rank, std::size_t lane) const {
    const auto found = lanes_.find({rank, lane});
    return found == lanes_.end() ? has_left(rank, 0) : found->second == nullptr;
  }

  bool is_out(int rank, std::size_t lane) const {
    return net_.is_dead(rank) || has_left(rank, lane) || aborted_[lane];
  }

  bool is_troubled(const party& p) const {
    return is_out(p.rank, p.lane) || is_out(p.other->rank, p.lane);
  }

  void wake_up(int rank) {
    mesh::protocol& protocol = net_.node(rank);
    while (protocol.has_ready()) std::function(static_cast<sleeper&>(protocol.take_ready()).wake)();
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

  bool sweep() {
    bool progress = false;
    for (int rank = 0; rank < size_; ++rank) {
      if (net_.is_dead(rank)) continue;
      progress |= net_.serve_all_links(rank);
      wake_up(rank);
    }
    return progress;
  }

  /// Returns the end that is `rank`'s.
  party& make_call(int rank, int peer, std::size_t lane, const mesh::stream_topic& topic) {
    party& caller = parties_.emplace_back();
    party& callee = parties_.emplace_back();
    caller.rank = rank;
    callee.rank = peer;
    for (party* p : {&caller, &callee}) {
      p->other = p == &caller ? &callee : &caller;
      p->id = parties_.size() + (p == &caller ? 0 : 1);
      p->lane = lane;
      p->subject = topic;
      p->wake = [p] { p->awake = true; };
      p->out.wake = [this, p] { end_transfer(*p, p->out); };
      p->in.wake = [this, p] { end_transfer(*p, p->in); };
    }
    return caller;
  }

  static void hold(party& p, mesh::stream& s) {
    p.line = &s;
    p.ticket = s.address / 2;
    s.user = &p;
  }

  static bool is_unanswered(const party& p) { return p.ticket == 0; }

  void open(int rank, int peer) {
    const std::size_t lane = dice_.one_in(2) ? usual_lane_ : dice_.below(lanes_with_lines);
    mesh::context* const ctx = lane_of(rank, lane);
    if (ctx == nullptr) return;
    const std::size_t choice = dice_.below(6);
    const mesh::stream_topic topic{choice < 2        ? topic_kind::channel_up
                                   : dice_.one_in(2) ? topic_kind::bundle
                                                     : topic_kind::object,
                                   dice_.one_in(5) ? 1U : 0U};
    if (choice >= 4) return listen(rank, dice_.one_in(2) ? peer : mesh::any_peer, lane, topic);
    if (topic.is_simultaneous() && peer == rank) return;
    const auto met = std::ranges::find_if(parties_, [&](const party& p) {
      return topic.is_simultaneous() && is_unanswered(p) && p.rank == rank &&
             p.other->rank == peer && p.lane == lane && p.subject == topic;
    });
    party& p = met != parties_.end() ? *met : make_call(rank, peer, lane, topic);
    hold(p, net_.node(rank).open_stream(*ctx, peer, topic));
  }

  void listen(int rank, int peer, std::size_t lane, const mesh::stream_topic& topic) {
    attendant& o = listeners_.emplace_back();
    o.rank = rank;
    o.lane = lane;
    o.ear.user = &o;
    o.ear.outlasts_peers = dice_.one_in(2);
    o.wake = [this, &o] {
      count(sight::answered_later, o.ear.accepted != nullptr);
      end_listening(o);
    };
    net_.node(rank).accept_stream(o.ear, *lane_of(rank, lane), peer, topic);
    count(sight::answered_at_once, o.ear.accepted != nullptr);
    if (o.ear.accepted != nullptr || o.ear.failure) end_listening(o);
  }

  /// Whether anybody could still call it.
  bool has_hope(const attendant& o) const {
    if (o.ear.peer != mesh::any_peer) return !is_out(o.ear.peer, o.lane);
    bool hope = o.ear.outlasts_peers && !aborted_[o.lane];
    for (int peer = 0; peer < size_; ++peer) hope |= peer != o.rank && !is_out(peer, o.lane);
    return hope;
  }

  void end_listening(attendant& o) {
    mesh::stream* const s = o.ear.accepted;
    count(sight::listener_failed, s == nullptr);
    require(s != nullptr || (o.ear.failure && !has_hope(o)), "a listener fails only with cause");
    if (s == nullptr) {
      for (const party& p : parties_) {
        require(!is_unanswered(p) || !o.wants(p) || p.other->hung_up || is_troubled(p),
                "a listener does not fail while a line is on its way to it");
      }
      return stop(o);
    }
    for (party& p : parties_) {
      if (!is_unanswered(p) || !o.wants(p) || p.other->rank != s->peer) continue;
      if (p.other->ticket != s->address / 2) {
        require(p.subject.kind == topic_kind::object && p.other->hung_up, "lines match in order");
        count(sight::object_forgotten);
        p.ticket = p.other->ticket;
        continue;
      }
      const auto first = std::ranges::find_if(listeners_, [&](auto& l) { return l.wants(p); });
      require(&*first == &o, "listeners are served in order");
      hold(p, *s);
      return stop(o);
    }
    require(false, "a listener answers a line that was dialled for it");
  }

  void stop(attendant& o) {
    mesh::protocol::cancel_accept(o.ear, *lane_of(o.rank, o.lane));
    listeners_.remove_if([&o](const attendant& other) { return &other == &o; });
  }

  void use(int rank) {
    if (!listeners_.empty() && listeners_.front().rank == rank && dice_.one_in(20)) {
      count(sight::listener_cancelled);
      return stop(listeners_.front());
    }
    party* chosen = nullptr;
    for (std::size_t held = 0; party & p : parties_) {
      if (p.rank == rank && p.line != nullptr && dice_.one_in(++held)) chosen = &p;
    }
    if (chosen == nullptr) return;
    party& p = *chosen;
    mesh::protocol& protocol = net_.node(rank);
    const std::size_t choice = dice_.below(12);
    if (choice == 0) {
      hang_up(p, dice_.one_in(2) ? error() : error(errc::cancelled, std::to_string(p.id)));
    } else if (choice == 1 && p.line->ctx != nullptr && !p.line->ctx->left) {
      party& branch = make_call(rank, p.other->rank, p.lane, {topic_kind::substream});
      branch.trunk = &p;
      branch.other->trunk = p.other;
      p.other->branches.push_back(branch.other);
      hold(branch, protocol.open_substream(*p.line));
    } else if (choice < 4 && p.line->ctx != nullptr) {
      answer_branch(p);
    } else if (choice < 6 || p.line->ended || p.line->ctx->left) {
      look(p);
    } else if (choice < 8) {
      protocol.send_inline(*p.line, words_of(p, p.told++, protocol.max_inline(*p.line)));
    } else {
      begin_transfer(p, choice < 10 ? p.out : p.in);
    }
  }

  bool answer_branch(party& parent) {
    mesh::stream* const s = net_.node(parent.rank).accept_substream(*parent.line);
    if (s == nullptr) return false;
    require(!parent.branches.empty() && parent.branches.front()->other->ticket == s->address / 2 &&
                s->user == nullptr,
            "branches match in order");
    count(sight::branch_answered);
    hold(*parent.branches.front(), *s);
    parent.branches.pop_front();
    return true;
  }

  void begin_transfer(party& p, parcel& x) {
    if (x.ctx != nullptr || x.failure) return;
    mesh::protocol& protocol = net_.node(p.rank);
    x.data = words_of(&x == &p.out ? p : *p.other, ~x.count, largest_message);
    const auto buffer = std::as_writable_bytes(std::span(x.data));
    protocol.begin_on_stream(x, *p.line, {.kind = detail::op_kind::send});
    if (&x == &p.out) return protocol.send(x, x.own, p.other->rank, buffer);
    std::ranges::fill(x.data, '?');
    protocol.receive(x, x.own, p.other->rank, buffer);
  }

  void end_transfer(party& p, parcel& x) {
    if (x.failure) {
      return require(
          x.failure != errc::mismatch && (p.hung_up || p.other->hung_up || is_troubled(p)),
          "a transfer fails only with cause");
    }
    const std::size_t index = x.count++;
    if (&x == &p.out) return;
    require(x.data == words_of(*p.other, ~index, largest_message), "messages arrive in order");
    count(x.data.size() > wire::max_payload ? sight::large_message : sight::small_message);
  }

  void end_transfers(party& p) {
    for (parcel* x : {&p.out, &p.in}) net_.node(p.rank).fail(*x, error(errc::cancelled));
  }

  void hang_up(party& p, const error& cause) {
    p.hung_up = cause;
    count(sight::hung_up_half_open, p.subject.is_simultaneous() && is_unanswered(*p.other));
    end_transfers(p);
    net_.node(p.rank).close_stream(*std::exchange(p.line, nullptr), cause);
  }

  static bool has_lost_trunk(const party& p) {
    return p.trunk != nullptr &&
           (p.trunk->hung_up || p.trunk->other->hung_up || has_lost_trunk(*p.trunk));
  }

  void look(party& p) {
    if (!std::exchange(p.awake, false)) return;
    mesh::protocol& protocol = net_.node(p.rank);
    mesh::stream& s = *p.line;
    const bool had_notes = !s.inlines.empty();
    for (; !s.inlines.empty(); protocol.pop_inline(s)) {
      require(p.read < p.other->told, "a note has been told");
      require(s.first_inline() == words_of(*p.other, p.read++, protocol.max_inline(s)),
              "notes arrive in order");
    }
    count(sight::mutual_met, had_notes && p.subject.is_simultaneous());
    p.saw_end = static_cast<bool>(s.ended);
    if (!s.ended) return;
    require(p.other->hung_up || is_troubled(p) || has_lost_trunk(p), "a line ends only with cause");
    const bool has_all = p.read == p.other->told;
    if (s.finished) {
      require(p.other->hung_up && !*p.other->hung_up, "only an orderly hang-up finishes a line");
      require(has_all, "a finished line has lost no note");
      require(p.in.ctx == nullptr || p.in.count == p.other->out.count, "nor any message");
      count(sight::notes_past_finish, had_notes);
    } else if (s.ctx == nullptr) {
      count(sight::lane_ended);
    } else if (s.peer_closed) {
      require(s.ended.message() == std::to_string(p.other->id), "the cause reaches the peer");
      require(has_all, "notes outlast a failure");
      count(sight::notes_past_failure, had_notes);
    } else if (has_lost_trunk(p)) {
      count(sight::branch_cut);
    } else if (s.ended == errc::closed) {
      require(has_all, "notes outlast their writer's leaving");
      count(sight::notes_past_leave, had_notes);
    } else {
      require(s.ended == errc::peer_lost && net_.is_dead(p.other->rank), "the cause is the loss");
      count(sight::peer_lost);
    }
  }

  /// Once nothing more can happen.
  void check_that_nobody_waits_in_vain() {
    for (party& p : parties_) {
      if (p.line == nullptr || net_.is_dead(p.rank)) continue;
      look(p);
      const bool dialled_branch = p.trunk != nullptr && p.id % 2 == 0;
      const bool over = p.other->hung_up || is_troubled(p) ||
                        (dialled_branch && (p.trunk->line == nullptr || p.trunk->line->ended));
      require(p.saw_end || !over, "every line learns of its end");
      if (p.saw_end) continue;
      require(p.read == p.other->told, "every note arrives");
      require(
          p.in.ctx == nullptr || (p.other->out.ctx == nullptr && p.other->out.count == p.in.count),
          "a send meets its receive");
      require(p.branches.empty() || answer_branch(p), "every branch arrives");
    }
    for (const attendant& o : listeners_) {
      if (net_.is_dead(o.rank)) continue;
      require(has_hope(o), "a listener that nobody can call fails");
      for (const party& p : parties_) {
        const bool forgotten = p.subject.kind == topic_kind::object && p.other->hung_up;
        require(!o.wants(p) || !is_unanswered(p) || forgotten || is_troubled(p),
                "a line meets its listener");
      }
    }
  }

  /// Branches go with their trunks, and objects that were given up must have gone by themselves.
  void answer_everything(int rank) {
    if (net_.is_dead(rank)) return;
    for (std::size_t lane = 0; lane < lanes_with_lines; ++lane) lane_of(rank, lane);
    for (party& p : parties_) {
      if (p.rank != rank || !is_unanswered(p) || p.trunk != nullptr || has_left(rank, p.lane))
        continue;
      if (p.subject.is_simultaneous()) {
        hold(p, net_.node(rank).open_stream(*lane_of(rank, p.lane), p.other->rank, p.subject));
      } else if (p.subject.kind == topic_kind::bundle || !p.other->hung_up || is_troubled(p)) {
        listen(rank, p.other->rank, p.lane, p.subject);
        require(listeners_.empty(), "a line that has come is answered at once");
      }
    }
  }

  dice dice_;
  fault fault_;
  sightings& seen_;
  int size_;
  std::size_t moves_ = 40 + dice_.below(200);
  std::size_t usual_lane_ = dice_.below(lanes_with_lines);  // So that calls often meet.
  network net_;
  std::map<std::pair<int, std::size_t>, mesh::context*> lanes_;
  std::array<bool, lanes_with_lines> aborted_{};
  std::list<party> parties_;
  std::list<attendant> listeners_;
};

TEST_CASE("a lagging sweep of an aborted lane keeps its lines in order") {
  sightings seen;
  CHECK_NOTHROW(telephony(5389, fault::abortion, seen).run());
}

TEST_CASE("lines keep their promises in seeded simulations", "[seeded]") {
  constexpr std::array faults{fault::none, fault::abortion, fault::desertion, fault::death};
  sightings seen;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(seed);
    REQUIRE_NOTHROW(telephony(seed, faults[seed % faults.size()], seen).run());
  }
  for (int what = 0; what < static_cast<int>(sight::count); ++what) {
    CAPTURE(what);
    CHECK(seen[static_cast<sight>(what)] > 0);
  }
}

}  // namespace
}  // namespace convene::test
