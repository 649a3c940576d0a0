#include "mesh/simulation.hpp"

#include <list>
#include <map>

#include <fmt/core.h>

#include "mesh/node.hpp"
#include "mesh/wire.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using detail::op_kind;

void require(bool holds, std::string_view promise) {
  if (!holds) throw std::logic_error(std::string(promise));
}

struct message {
  int from;
  int to;
  std::size_t size;
  std::uint64_t seed;
};

/// A collective, or one message of a tag: what is to happen, and what did.
struct script {
  std::vector<std::vector<message>> steps;
  int odd_rank = -1;  // It has another signature.
  bool cancelled = false;
  std::map<int, error> outcomes;  // By rank; for a message, 0 is the sender and 1 the receiver.
};

/// Scripts that one rank must start in order.
struct queue {
  std::uint64_t lane;
  op_kind kind;
  std::uint32_t tag;
  std::deque<script>* scripts;
  std::size_t next = 0;
  bool receiving = false;
};

struct operation : mesh::exchange {
  queue* source = nullptr;
  script* plan = nullptr;
  std::size_t step = 0;
  std::list<std::pair<mesh::transfer, bytes>> parts;
  std::vector<std::pair<const bytes*, message>> expected;
};

struct rank_state {
  rank_state(int rank, int size, std::size_t budget) : node(rank, size, budget, pool) {}
  ~rank_state() {
    for (operation& op : running) node.fail(op, error(errc::closed));
  }

  core::pool pool;
  std::list<operation> running;
  mesh::node node;
  std::list<queue> queues;
  std::map<std::uint64_t, bool> left;  // By lane.
  bool dead = false;
};

class simulation {
 public:
  simulation(std::uint64_t seed, fault injected, coverage& seen)
      : dice_(seed),
        fault_(injected),
        seen_(seen),
        size_((injected == fault::none ? 1 : 2) + dice_.rank(4)) {
    const std::size_t budget = std::size_t{256} << (3 * dice_.below(4));
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(rank, size_, budget);
    for (int a = 0; a < size_; ++a) {
      for (int b = 0; b <= a; ++b) connect(a, b);
    }
    for (std::uint64_t lane = 0, lanes = 1 + dice_.below(3); lane < lanes; ++lane) plan_lane(lane);
    if (fault_ == fault::mismatch)
      collectives_[0][dice_.below(collectives_[0].size())].odd_rank = dice_.rank(size_);
  }

  void run() {
    const std::size_t death_time = fault_ == fault::death ? dice_.amount(3000) : SIZE_MAX;
    // Each rank has its own pace, so some fall far behind.
    std::vector<std::size_t> slowness;
    while (std::ssize(slowness) < size_) slowness.push_back(1 + dice_.amount(12));
    for (std::size_t time = 0, idle = 0; idle < 100 || sweep(); ++time) {
      if (time == death_time) at(victim_ = dice_.rank(size_)).dead = true;
      const int rank = dice_.rank(size_);
      if (idle >= 100) idle = 0;
      if (dice_.one_in(slowness[static_cast<std::size_t>(rank)])) idle = act(rank) ? 0 : idle + 1;
    }
    check_the_end();
  }

 private:
  rank_state& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  void connect(int a, int b) {
    const bool rings = a != b && dice_.one_in(3);
    wire& there = wires_.try_emplace({a, b}, at(a).node, a, at(b).node, b, rings).first->second;
    wire& back = wires_.try_emplace({b, a}, at(b).node, b, at(a).node, a, rings).first->second;
    const std::size_t payload = std::size_t{32} << (2 * dice_.below(4));
    at(a).node.set_link(b, payload, there.pair_with(back));
    at(b).node.set_link(a, payload, back.pair_with(there));
  }

  message random_message(int from, int to) {
    return {from, to, dice_.amount(3000), dice_.below(SIZE_MAX)};
  }

  void plan_lane(std::uint64_t lane) {
    std::deque<script>& scripts = collectives_[lane];
    scripts.resize(1 + dice_.below(6));
    for (script& s : scripts) {
      s.steps.resize(1 + dice_.below(3));
      for (auto& step : s.steps) {
        for (std::size_t i = dice_.amount(12); i > 0 && size_ > 1; --i) {
          const int from = dice_.rank(size_);
          step.push_back(random_message(from, (from + 1 + dice_.rank(size_ - 1)) % size_));
        }
      }
    }
    for (rank_state& r : ranks_) {
      r.queues.push_back({lane, op_kind::all_reduce, 0, &scripts});
      r.left[lane] = false;
    }
    for (std::uint32_t tag = 0; tag < 3; ++tag) {
      const int from = dice_.rank(size_);
      const int to = dice_.rank(size_);
      std::deque<script>& sends = messages_[{lane, tag}];
      sends.resize(dice_.below(6));
      for (script& s : sends) s.steps = {{random_message(from, to)}};
      at(from).queues.push_back({lane, op_kind::send, tag, &sends});
      at(to).queues.push_back({lane, op_kind::recv, tag, &sends});
    }
  }

  bool act(int rank) {
    rank_state& r = at(rank);
    if (r.dead) return false;
    switch (dice_.below(8)) {
      case 0:
        return start(r,
                     *std::next(r.queues.begin(), dice_.rank(static_cast<int>(r.queues.size()))));
      case 1:
      case 2:
        return wires_.at({rank, dice_.rank(size_)}).write(dice_);
      case 3:
      case 4:
        return read(rank, dice_.rank(size_));
      case 5:
        return advance(r);
      case 6:
        return leave_finished_lanes(r);
      default:
        disturb(r);
        return false;
    }
  }

  /// Tries everything once, and returns whether anything could still happen.
  bool sweep() {
    bool progress = false;
    for (rank_state& r : ranks_) {
      if (r.dead) continue;
      for (queue& q : r.queues) progress |= start(r, q);
      for (int peer = 0; peer < size_; ++peer) {
        progress |= wires_.at({r.node.rank(), peer}).write(dice_);
        progress |= read(r.node.rank(), peer);
      }
      progress |= advance(r);
      progress |= leave_finished_lanes(r);
    }
    return progress;
  }

  bool read(int rank, int peer) {
    if (wires_.at({peer, rank}).read(dice_, seen_.landings)) return true;
    if (!at(peer).dead || std::exchange(told_of_death_[rank], true)) return false;
    at(rank).node.disconnected(peer, "it died");
    return true;
  }

  bool start(rank_state& r, queue& q) {
    // With one receive at a time, a cancelled one can be tried again for the same message.
    if (q.next == q.scripts->size() || (q.receiving && fault_ == fault::cancellation)) return false;
    operation& op = r.running.emplace_back();
    op.source = &q;
    op.plan = &(*q.scripts)[q.next++];
    mesh::lane& lane = r.node.open(q.lane);
    if (q.kind == op_kind::all_reduce) {
      r.node.begin_collective(op, lane, {.count = op.plan->odd_rank == r.node.rank() ? 2U : 1U});
    } else {
      const message& m = op.plan->steps[0][0];
      q.receiving = q.kind == op_kind::recv;
      r.node.begin_point_to_point(op, lane, {.kind = op_kind::send}, q.receiving ? m.from : m.to,
                                  q.tag);
    }
    post_step(r, op);
    r.node.close_ring(op);
    r.node.make_ready(op);
    return true;
  }

  void post_step(rank_state& r, operation& op) {
    for (const message& m : op.plan->steps[op.step++]) {
      if (m.from == r.node.rank() && op.source->kind != op_kind::recv) {
        auto& [transfer, data] = op.parts.emplace_back();
        data = random_bytes(m.size, m.seed);
        r.node.send(op, transfer, m.to, data);
        seen_.offers += transfer.head.type == mesh::frame_type::offer ? 1 : 0;
      }
      if (m.to == r.node.rank() && op.source->kind != op_kind::send) {
        auto& [transfer, data] = op.parts.emplace_back();
        data.resize(m.size);
        op.expected.emplace_back(&data, m);
        r.node.receive(op, transfer, m.from, data);
      }
    }
  }

  bool advance(rank_state& r) {
    if (!r.node.has_ready()) return false;
    auto& op = static_cast<operation&>(r.node.take_ready());
    while (op.home != nullptr && op.transfers.empty() && op.step < op.plan->steps.size())
      post_step(r, op);
    if (op.transfers.empty() && op.checked() && !op.point_to_point()) r.node.finish(op);
    if (op.home == nullptr) end(r, op);
    return true;
  }

  void end(rank_state& r, operation& op) {
    require(op.transfers.empty(), "an ended operation has let go of its buffers");
    for (const auto& [data, m] : op.expected) {
      require(op.failure || *data == random_bytes(m.size, m.seed), "success means right data");
    }
    ++(op.failure ? seen_.failures : seen_.successes);
    const op_kind kind = op.source->kind;
    op.plan
        ->outcomes[kind == op_kind::all_reduce ? r.node.rank() : (kind == op_kind::recv ? 1 : 0)] =
        op.failure;
    op.source->receiving = false;
    // So that a late read of a buffer shows as wrong data, even without AddressSanitizer.
    for (auto& part : op.parts) std::fill(part.second.begin(), part.second.end(), std::byte{0xEE});
    r.running.remove_if([&](const operation& other) { return &other == &op; });
  }

  void disturb(rank_state& r) {
    if (r.running.empty()) return;
    operation& op = *std::next(r.running.begin(), dice_.rank(static_cast<int>(r.running.size())));
    if (op.home == nullptr) return;
    if (dice_.one_in(20)) r.node.probe(op);
    if (fault_ != fault::cancellation || !dice_.one_in(12)) return;
    const bool unmatched = op.source->kind == op_kind::recv &&
                           op.transfers.front().state == mesh::transfer::phase::posted;
    r.node.fail(op, error(errc::cancelled, "cancelled", {r.node.rank()}));
    seen_.sends_past_recall += op.failure ? 0 : 1;
    if (unmatched) {
      --op.source->next;
    } else if (op.failure) {
      op.plan->cancelled = true;
    }
    end(r, op);
  }

  static bool leave_finished_lanes(rank_state& r) {
    for (auto& [key, left] : r.left) {
      const std::uint64_t lane = key;
      const auto unstarted = [&](const queue& q) {
        return q.lane == lane && q.next < q.scripts->size();
      };
      const auto in_lane = [&](const operation& op) { return op.source->lane == lane; };
      if (left || std::ranges::any_of(r.queues, unstarted) ||
          std::ranges::any_of(r.running, in_lane))
        continue;
      r.node.leave(r.node.open(lane));
      left = true;
      return true;
    }
    return false;
  }

  /// That `e` has one of the causes that this run can explain.
  void check_outcome(const error& e, const script& s, std::uint64_t lane,
                     bool touches_victim) const {
    const bool explained = (s.cancelled && e == errc::cancelled) ||
                           (fault_ == fault::mismatch && lane == 0 && e == errc::mismatch) ||
                           (touches_victim && e == errc::peer_lost && e.ranks()[0] == victim_);
    require(!e || explained, fmt::format("nothing fails without a cause, but: {}", e.message()));
  }

  void check_the_end() {
    for (rank_state& r : ranks_) {
      if (r.dead) continue;
      require(r.running.empty(), "every operation ends");
      require(!r.node.has_output(), "every frame goes out");
      require(r.node.records() == 0, "lanes that all have left leave no state");
    }
    for (const auto& [lane, scripts] : collectives_) {
      bool reported = false;
      for (const script& s : scripts) {
        for (const auto& [rank, e] : s.outcomes) {
          check_outcome(e, s, lane, victim_ >= 0);
          reported = reported || (s.odd_rank >= 0 && e == errc::mismatch);
          require(rank != s.odd_rank || e, "the rank that differs from all others cannot succeed");
        }
      }
      require(reported || fault_ != fault::mismatch || lane != 0,
              "a mismatched call itself reports it");
    }
    for (auto& [address, scripts] : messages_) {
      for (script& s : scripts) {
        const message& m = s.steps[0][0];
        for (const auto& outcome : s.outcomes) {
          check_outcome(outcome.second, s, address.first, m.from == victim_ || m.to == victim_);
        }
        if (fault_ == fault::cancellation)
          require(!s.outcomes[0] || s.outcomes[1], "a failed send fails its receive");
      }
    }
  }

  dice dice_;
  fault fault_;
  coverage& seen_;
  int size_;
  int victim_ = -1;
  std::map<int, bool> told_of_death_;
  std::map<std::uint64_t, std::deque<script>> collectives_;
  std::map<std::pair<std::uint64_t, std::uint32_t>, std::deque<script>> messages_;
  std::deque<rank_state> ranks_;
  std::map<std::pair<int, int>, wire> wires_;
};

}  // namespace

void simulate(std::uint64_t seed, fault injected, coverage& seen) {
  simulation(seed, injected, seen).run();
}

}  // namespace convene::test
