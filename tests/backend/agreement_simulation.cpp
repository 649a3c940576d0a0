// The agreement, on a few simulated ranks with overlapping groups and their lanes.

#include <deque>
#include <list>
#include <numeric>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "backend/agreement.hpp"
#include "mesh/network.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using detail::op_kind;
using offload_state = mesh::operation::offload_state;

enum class mishap { none, cancellation, timeout, death, mismatch, lane_abort, group_abort };

/// How often things happened, so that a test can tell that its seeds reach them.
struct tally {
  long successes = 0;
  long failures = 0;
  long cancelled_too_late = 0;
  long rolled_back = 0;
  long rolled_back_by_death = 0;
  long started_by_only_some = 0;
  long passed_a_bystander = 0;
};

struct planned_context {
  planned_context* root = nullptr;
  std::vector<int> peers;
  std::map<int, mesh::context*> held;  // By peer.
  bool excused = false;                // Anything on it may fail; for a root, on its lanes too.
  bool broken = false;                 // Anything on it may fail.
};

struct planned_operation {
  bool involves(int peer) const { return std::ranges::count(peers, peer) > 0; }
  bool is_point_to_point() const { return from >= 0; }

  planned_context* on = nullptr;
  std::vector<int> peers;
  int from = -1;
  int to = -1;
  std::uint32_t tag = 0;
  bool ends_early = false;  // A rank's backend need not wait for the others'.
  bool excused = false;
  bool rolled_back = false;
  bool send_failed = false;
  bool received = false;
  int odd_peer = -1;
  std::size_t begun = 0;
  std::size_t started = 0;
  std::size_t backends_done = 0;
  std::size_t ended = 0;
  std::uint64_t timestamp = 0;
};

struct planned_part {
  planned_operation* plan;
  op_kind kind;
};

struct running_part : mesh::operation, planned_part {
  explicit running_part(const planned_part& what) : planned_part(what), args(kind, {}, {}, 0, {}) {}

  detail::op_args args;
  std::optional<backends::agreement::entry> entry;
  bool in_backend = false;
  bool again = false;
};

struct agreeing_rank {
  agreeing_rank(mesh::protocol& own, bool commits) : protocol(own), order(own, commits) {}
  ~agreeing_rank() {
    for (running_part& p : running) protocol.operations.fail(p, error(errc::closed));
  }

  mesh::protocol& protocol;
  backends::agreement order;
  std::list<planned_part> unbegun;
  std::list<running_part> running;
  std::vector<const planned_operation*> started;
};

class agreement_simulation {
 public:
  agreement_simulation(std::uint64_t seed, bool commits, mishap kind, tally& seen)
      : dice_(seed),
        fate_(mix(seed)),
        commits_(commits),
        confirms_done_(commits && seed % 2 == 0),
        mishap_(kind),
        seen_(seen),
        size_(2 + dice_.rank(4)),
        net_(dice_, size_, {.bytes = 4096, .quota = SIZE_MAX}) {
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(net_.protocol_of(rank), commits);
    plan_contexts();
    for (std::size_t count = 1 + dice_.amount(30); count > 0; --count) plan_operation();
  }

  /// Returns how many steps it took. The mishap comes before step `when`, or else at random.
  std::size_t run(std::optional<std::size_t> when) {
    const bool often = !when && mishap_ == mishap::cancellation;
    const std::size_t moment = when.value_or(fate_.amount(600));
    const auto run_phase = [&](std::size_t base) {
      return base + run_until_quiet(
                        dice_, size_,
                        [&](std::size_t step) {
                          if (often ? fate_.one_in(20) : base + step == moment) inject();
                        },
                        [this](int rank) { return act(rank, false); },
                        [this] { return step_all(); });
    };
    if (dice_.one_in(3)) bystander_ = dice_.rank(size_);
    const std::size_t steps = run_phase(0);
    check_all_ended();
    if (std::exchange(bystander_, -1) < 0) return check_the_end(), steps;
    const std::size_t total = run_phase(steps + 1);
    check_all_ended();
    return check_the_end(), total;
  }

 private:
  agreeing_rank& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }
  bool is_active(int rank) const { return rank != bystander_ && !net_.is_dead(rank); }

  template <class Range>
  static auto& pick(Range& range, dice& d) {
    return *std::next(range.begin(), d.rank(static_cast<int>(range.size())));
  }

  void plan_contexts() {
    planned_context& world = contexts_.emplace_back();
    world.root = &world;
    world.peers = at(0).protocol.world().ranks->peers();
    for (const int peer : world.peers) world.held[peer] = &at(peer).protocol.world();
    for (std::uint64_t number = dice_.below(4); number > 0; --number) plan_split(number);
    for (std::uint64_t number = 1 + dice_.below(4); number > 0; --number) {
      planned_context& root = *pick(contexts_, dice_).root;
      planned_context& planned = contexts_.emplace_back(planned_context{&root, root.peers, {}});
      for (const int peer : planned.peers)
        planned.held[peer] = &at(peer).protocol.contexts.open(*root.held[peer], {.number = number});
    }
  }

  void plan_split(std::uint64_t number) {
    planned_context& part = contexts_.emplace_back();
    part.root = &part;
    part.peers = contexts_.front().peers;
    for (int& peer : part.peers) std::swap(peer, pick(part.peers, dice_));
    part.peers.resize(1 + dice_.below(part.peers.size()));
    std::vector<mesh::context*> formed;
    formed.reserve(ranks_.size());
    for (agreeing_rank& r : ranks_)
      formed.push_back(
          &r.protocol.contexts.open(r.protocol.world(), {mesh::context_kind::split, number}));
    for (bool progress = true; std::exchange(progress, false);) {
      for (int rank = 0; rank < size_; ++rank) progress |= net_.serve_all_links(rank);
    }
    for (int peer = 0; peer < size_; ++peer) {
      mesh::context& ctx = *formed[static_cast<std::size_t>(peer)];
      if (std::ranges::count(part.peers, peer) == 0) {
        at(peer).protocol.contexts.leave(ctx);
        continue;
      }
      at(peer).protocol.contexts.narrow(ctx, part.peers);
      part.held[peer] = &ctx;
    }
  }

  void plan_operation() {
    planned_operation& op = plans_.emplace_back();
    op.on = &pick(contexts_, dice_);
    op.ends_early = dice_.one_in(3);
    op.peers = op.on->peers;
    if (dice_.one_in(2)) {
      for (const int peer : op.peers) at(peer).unbegun.push_back({&op, op_kind::barrier});
      return;
    }
    op.from = pick(op.peers, dice_);
    op.to = pick(op.peers, dice_);
    op.tag = static_cast<std::uint32_t>(plans_.size());
    op.peers = {op.from, op.to};
    at(op.from).unbegun.push_back({&op, op_kind::send});
    at(op.to).unbegun.push_back({&op, op_kind::recv});
  }

  bool step_all() {
    bool progress = false;
    for (int rank = 0; rank < size_; ++rank) progress |= act(rank, true);
    return progress;
  }

  /// Takes one kind of step at random, or every kind if `all`.
  bool act(int rank, bool all) {
    if (!is_active(rank)) return false;
    agreeing_rank& r = at(rank);
    const std::size_t choice = dice_.below(11);
    bool progress = all && net_.serve_all_links(rank);
    if (choice < 3) progress |= net_.write(rank, dice_.rank(size_));
    if (choice >= 3 && choice < 6) progress |= net_.read(rank, dice_.rank(size_));
    if (all || choice == 6) progress |= begin_one(r);
    if (all || choice == 7) progress |= advance_one(r);
    if (all || choice == 8) progress |= start_one(r);
    if (all || choice == 9) progress |= finish_one(r);
    if (all || choice == 10) progress |= leave_one(r);
    return progress;
  }

  /// Begins operations in any order, except that a context's collectives keep theirs.
  bool begin_one(agreeing_rank& r) {
    if (r.unbegun.empty()) return false;
    const planned_part wanted = pick(r.unbegun, dice_);
    const auto next = std::ranges::find_if(r.unbegun, [&](const planned_part& p) {
      return p.kind == wanted.kind &&
             (wanted.kind == op_kind::barrier ? p.plan->on == wanted.plan->on
                                              : p.plan == wanted.plan);
    });
    running_part& p = r.running.emplace_back(*next);
    r.unbegun.erase(next);
    planned_operation& plan = *p.plan;
    ++plan.begun;
    mesh::context& ctx = *plan.on->held.at(r.protocol.rank());
    if (plan.is_point_to_point()) {
      p.args.peer = ctx.ranks->rank_of(p.kind == op_kind::send ? plan.to : plan.from);
      r.protocol.operations.begin_point_to_point(p, ctx, {.kind = op_kind::send}, p.args.peer,
                                                 plan.tag);
    } else {
      r.protocol.operations.begin_collective(
          p, ctx, {.count = plan.odd_peer == r.protocol.rank() ? 1U : 0U, .kind = p.kind});
    }
    if (!p.failure) r.order.begin(p.entry.emplace(p, p.args, pool_));
    return true;
  }

  bool advance_one(agreeing_rank& r) {
    if (!r.protocol.operations.has_runnable()) return false;
    auto& p = static_cast<running_part&>(r.protocol.operations.take_runnable());
    if (p.ctx != nullptr) return r.order.advance(*p.entry), true;

    const planned_context& planned = *p.plan->on;
    require(!p.failure || p.again || p.plan->excused || planned.broken || planned.excused ||
                planned.root->excused,
            "an operation fails only for a reason of its own: " + std::string(p.failure.message()));
    require(p.failure || !confirms_done_ || p.plan->backends_done == p.plan->peers.size(),
            "it succeeds only once all are done");
    p.plan->send_failed |= p.kind == op_kind::send && p.failure;
    p.plan->received |= p.kind == op_kind::recv && !p.failure;
    require(confirms_done_ || !p.plan->received || !p.plan->send_failed,
            "a receive succeeds only if its send does");
    ++(p.failure ? seen_.failures : seen_.successes);
    if (p.offload == offload_state::rolled_back) {
      const bool by_death = p.plan->is_point_to_point() && net_.is_dead(p.peer);
      ++(by_death ? seen_.rolled_back_by_death : seen_.rolled_back);
      p.plan->rolled_back |= !by_death;
    }
    if (p.again) {
      --p.plan->begun;
      r.unbegun.push_back(p);
    } else {
      ++p.plan->ended;
    }
    r.running.remove_if([&p](const running_part& other) { return &other == &p; });
    return true;
  }

  bool start_one(agreeing_rank& r) {
    const backends::agreement::entry* next = r.order.take_next();
    if (next == nullptr) return false;
    auto& p = static_cast<running_part&>(next->mesh_op);
    planned_operation& plan = *p.plan;
    require(plan.begun == plan.peers.size(), "it starts only when all are ready");
    require(plan.odd_peer < 0, "it starts only when all agree");
    require(plan.started++ == 0 || plan.timestamp == next->timestamp(),
            "it has one timestamp on all ranks");
    plan.timestamp = next->timestamp();
    require(r.started.empty() || r.started.back()->timestamp < plan.timestamp ||
                r.started.back() == &plan,
            "a rank starts operations in the order of their timestamps");
    r.started.push_back(&plan);
    p.in_backend = true;
    return true;
  }

  bool finish_one(agreeing_rank& r) {
    const auto done = std::ranges::find_if(r.running, [](const running_part& p) {
      return p.in_backend && p.ctx != nullptr &&
             (p.plan->ends_early || p.plan->started == p.plan->peers.size());
    });
    if (done == r.running.end()) return false;
    done->in_backend = false;
    ++done->plan->backends_done;
    confirms_done_ ? r.order.confirm_done(*done->entry) : r.order.succeed(*done->entry);
    r.protocol.operations.make_runnable(*done);
    return true;
  }

  /// Leaves a context as soon as it can, while the other ranks may still be in their backends.
  bool leave_one(agreeing_rank& r) {
    for (planned_context& planned : contexts_) {
      const auto is_on_it = [&planned](const planned_part& p) { return p.plan->on == &planned; };
      if (!planned.held.contains(r.protocol.rank()) || std::ranges::any_of(r.unbegun, is_on_it) ||
          std::ranges::any_of(r.running, is_on_it)) {
        continue;
      }
      r.protocol.contexts.leave(*planned.held.extract(r.protocol.rank()).mapped());
      return true;
    }
    return false;
  }

  void inject() {
    const int rank = fate_.rank(size_);
    if (!is_active(rank)) return;
    agreeing_rank& r = at(rank);
    planned_context& planned = pick(contexts_, fate_);
    planned_operation& plan = pick(plans_, fate_);
    if (mishap_ == mishap::cancellation || mishap_ == mishap::timeout) {
      if (!r.running.empty()) cancel_or_time_out(r, pick(r.running, fate_));
    } else if (mishap_ == mishap::death) {
      kill(rank);
    } else if (mishap_ == mishap::mismatch) {
      if (plan.is_point_to_point() || plan.begun > 0 || plan.peers.size() == 1) return;
      plan.odd_peer = pick(plan.peers, fate_);
      plan.on->broken = true;
    } else if (mishap_ != mishap::none && planned.held.contains(rank) &&
               (planned.root == &planned) == (mishap_ == mishap::group_abort)) {
      planned.excused = true;
      r.protocol.failures.abort(*planned.held[rank], error(errc::aborted));
    }
  }

  void cancel_or_time_out(agreeing_rank& r, running_part& p) {
    if (p.ctx == nullptr) return;
    if (p.offload == offload_state::committed && mishap_ == mishap::cancellation) {
      ++seen_.cancelled_too_late;
      return;
    }
    if (p.offload == offload_state::committed) p.plan->on->root->excused = true;
    // A receive that has not matched leaves the message, so it is made again.
    p.again = p.kind == op_kind::recv && !p.requests.empty() &&
              p.requests.front().state == mesh::request::phase::posted;
    p.plan->excused |= !p.again;
    r.protocol.operations.fail(p, error(errc::cancelled));
  }

  void kill(int rank) {
    net_.kill(rank);
    for (planned_operation& plan : plans_) {
      if (!plan.involves(rank)) continue;
      plan.excused = true;
      plan.on->root->excused |= commits_;
    }
  }

  /// Every operation must have ended, unless it needs the bystander, which has done nothing.
  void check_all_ended() {
    for (int rank = 0; rank < size_; ++rank) {
      if (!is_active(rank)) continue;
      require(at(rank).unbegun.empty(), "every operation begins");
      for (const running_part& p : at(rank).running)
        require(p.plan->involves(bystander_), "every operation ends");
      if (!at(rank).running.empty() && !at(rank).started.empty()) ++seen_.passed_a_bystander;
    }
  }

  void check_the_end() {
    net_.check_that_nothing_remains();
    for (const planned_operation& plan : plans_) {
      require(!plan.rolled_back || plan.started == 0, "what one rank rolls back, none starts");
      if (plan.started == 0 || plan.started == plan.peers.size()) continue;
      ++seen_.started_by_only_some;
      require(!commits_ || plan.on->root->excused, "all start it or none, unless the group breaks");
    }
    if (!commits_) return;
    for (const planned_context& root : contexts_) {
      for (const int a : root.peers) {
        for (const int b : root.peers) {
          const auto ours = shared(root, a, b);
          const auto theirs = shared(root, b, a);
          const auto [x, y] = std::ranges::mismatch(ours, theirs);
          require(x == ours.end() || y == theirs.end(), "no rank skips what another has started");
        }
      }
    }
  }

  /// What `rank` has started in that group, of the operations that it shares with `other`.
  std::vector<const planned_operation*> shared(const planned_context& root, int rank, int other) {
    auto found = at(rank).started;
    std::erase_if(found, [&](const planned_operation* plan) {
      return plan->on->root != &root || !plan->involves(other);
    });
    return found;
  }

  dice dice_;
  dice fate_;
  const bool commits_;
  const bool confirms_done_;
  const mishap mishap_;
  tally& seen_;
  const int size_;
  network net_;
  core::pool pool_;
  std::deque<planned_context> contexts_;
  std::deque<planned_operation> plans_;
  std::deque<agreeing_rank> ranks_;
  int bystander_ = -1;
};

TEST_CASE("the agreement keeps its promises in seeded simulations", "[seeded]") {
  const bool commits = GENERATE(false, true);
  const mishap kind = GENERATE(mishap::none, mishap::cancellation, mishap::timeout, mishap::death,
                               mishap::mismatch, mishap::lane_abort, mishap::group_abort);
  tally seen;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(commits, kind, seed);
    REQUIRE_NOTHROW(agreement_simulation(seed, commits, kind, seen).run(std::nullopt));
  }
  CAPTURE(commits, kind);
  CHECK(seen.successes > 0);
  CHECK(seen.passed_a_bystander > 0);
  CHECK((seen.failures > 0) == (kind != mishap::none));
  if (commits && kind == mishap::cancellation) {
    CHECK(seen.cancelled_too_late > 0);
    CHECK(seen.rolled_back > 0);
  }
  if (commits && kind == mishap::death) CHECK(seen.rolled_back_by_death > 0);
  if (kind == mishap::timeout || kind == mishap::death) CHECK(seen.started_by_only_some > 0);
}

TEST_CASE("the agreement keeps its promises whichever step its mishap comes before", "[seeded]") {
  const bool commits = GENERATE(false, true);
  const mishap kind = GENERATE(mishap::cancellation, mishap::timeout, mishap::death);
  tally seen;
  for (std::uint64_t seed = 0, runs = 0; runs < seeds_to_run(); ++seed) {
    const std::size_t steps = agreement_simulation(seed, commits, kind, seen).run(SIZE_MAX);
    for (std::size_t step = 0; steps <= 250 && step <= steps; ++step, ++runs) {
      CAPTURE(commits, kind, seed, step);
      REQUIRE_NOTHROW(agreement_simulation(seed, commits, kind, seen).run(step));
    }
  }
  CHECK(seen.failures > 0);
}

}  // namespace
}  // namespace convene::test
