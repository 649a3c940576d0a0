#include <deque>
#include <list>

#include <fmt/format.h>

#include "mesh/fast_path.hpp"
#include "mesh/network.hpp"
#include "mesh/simulation.hpp"
#include "support/layouts.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using detail::op_kind;

/// Between ranks of a context's group.
struct message {
  int from;
  int to;
  std::size_t size;
  std::uint64_t seed;
};

/// A collective, or one message of a tag: what is to happen, and what did.
struct planned_op {
  std::vector<std::vector<message>> steps;
  std::optional<mesh::one_step_collective> one_step;  // If it suits the fast path.
  int odd_rank = -1;                                  // It has another signature.
  bool cancelled = false;
  std::map<int, error> outcomes;  // By rank; for a message, 0 is the sender and 1 the receiver.
};

struct context_plan {
  bool has(int peer) const { return std::ranges::count(peers, peer) > 0; }
  int peer_of(int rank) const { return peers.at(static_cast<std::size_t>(rank)); }

  const context_plan* parent = nullptr;
  mesh::context_key key;
  std::vector<int> peers;
  std::deque<planned_op> collectives;
  std::array<std::deque<planned_op>, 3> messages;  // By tag.
  std::set<errc> allowed_errors;                   // What anything on it may fail with.
};

/// A context as one rank holds it.
struct held_context {
  enum class stage { unopened, forming, open, done };

  context_plan* plan;
  stage now = stage::unopened;
  mesh::context* ctx = nullptr;
  bool leaving = false;
};

/// Planned operations that one rank must start in order.
struct queue {
  held_context* held;
  op_kind kind;
  std::uint32_t tag;
  std::deque<planned_op>* ops;
  std::size_t next = 0;
  bool receiving = false;
};

/// A send or a receive, with its memory.
struct part {
  bytes contents() const {
    if (!layout) return memory;
    const std::vector<std::size_t> places = layout->indices();
    bytes all(places.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = memory[places[i]];
    return all;
  }

  mesh::request req;
  bytes memory;
  std::optional<random_layout> layout;
  strided_view view;
};

/// Keeps a copy of each rank's message.
struct recording_receive final : mesh::one_step_receive {
  void consume(std::span<const std::byte*> payloads) override {
    for (const std::byte* payload : payloads)
      messages.emplace_back(payload, payload + (payload != nullptr ? collective.size : 0));
  }

  std::vector<bytes> messages;
};

struct operation : mesh::operation {
  recording_receive all_at_once;
  bool awaits_all_at_once = false;
  queue* source = nullptr;
  planned_op* plan = nullptr;
  int rank = 0;
  std::size_t step = 0;
  std::list<part> parts;
  std::vector<std::pair<const part*, message>> expected;
};

struct rank_state {
  explicit rank_state(mesh::protocol& p) : protocol(p), fast_path(p.peers) {}
  ~rank_state() {
    for (operation& op : running) protocol.operations.fail(op, error(errc::closed));
  }

  held_context& find_held(const context_plan* plan) {
    return *std::ranges::find(contexts, plan, &held_context::plan);
  }

  mesh::protocol& protocol;
  mesh::fast_path fast_path;
  operation* on_fast_path = nullptr;  // It is the only one running, and has not begun.
  std::list<operation> running;
  std::deque<queue> queues;
  std::deque<held_context> contexts;
};

using stage = held_context::stage;

class simulation {
 public:
  simulation(std::uint64_t seed, injection injected, coverage& seen)
      : dice_(seed),
        fault_dice_(mix(seed) + injected.step.value_or(0)),
        injected_(injected),
        seen_(seen),
        takes_all_paths_(seed % 2 == 1),
        size_((injected.kind == fault::none ? 1 : 2) + dice_.rank(4)),
        net_(dice_, size_,
             {.bytes = std::size_t{256} << (3 * dice_.below(4)),
              .quota = injected.kind == fault::overflow ? 4 + dice_.below(20) : SIZE_MAX,
              .prompt_lane_size = seed % 3 == 0 ? 1 : 8},
             seed % 4 == 1) {
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(net_.protocol_of(rank));
    for (std::size_t contexts = 1 + dice_.below(5); contexts > 0; --contexts) plan_context();
    for (rank_state& r : ranks_)
      r.contexts.front() = {&plans_.front(), stage::open, &r.protocol.world()};
  }

  std::size_t run() {
    const std::size_t when = injected_.step.value_or(fault_dice_.amount(1000));
    const std::size_t steps = run_until_quiet(
        dice_, size_,
        [&](std::size_t step) {
          const bool often = injected_.kind == fault::cancellation && !injected_.step;
          if (often ? fault_dice_.one_in(25) : step == when) inject();
        },
        [this](int rank) { return act(at(rank)); }, [this] { return step_all(); });
    check_the_end();
    seen_.direct_reads += net_.direct_reads;
    seen_.remote_reads += net_.remote_reads;
    seen_.sweeps += net_.sweeps;
    return steps;
  }

 private:
  rank_state& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  template <class Range>
  static auto& any_of(Range& range, dice& d) {
    return *std::next(range.begin(), d.rank(static_cast<int>(range.size())));
  }

  message random_message(int from, int to) {
    return {from, to, dice_.amount(3000), dice_.below(SIZE_MAX)};
  }

  void plan_one_step(planned_op& s, int size) {
    mesh::one_step_collective c{.sig = {}, .size = dice_.amount(64)};
    if (dice_.one_in(2)) (dice_.one_in(2) ? c.sender : c.receiver) = dice_.rank(size);
    s.one_step = c;
    s.steps = {{}};
    for (int from = 0; from < size; ++from) {
      for (int to = 0; to < size; ++to) {
        if (from != to && c.flows(from, to))
          s.steps[0].push_back({from, to, c.size, dice_.below(SIZE_MAX)});
      }
    }
  }

  void plan_context() {
    context_plan plan;
    plan.parent = plans_.empty() ? nullptr : &any_of(plans_, dice_);
    plan.key.number = dice_.below(2);
    plan.peers =
        plan.parent != nullptr ? plan.parent->peers : at(0).protocol.world().ranks->peers();
    if (injected_.kind == fault::overflow) {
      plan.allowed_errors.insert(errc::limit_exceeded);
    } else if (plan.parent != nullptr && dice_.one_in(3)) {
      plan.key = {mesh::context_kind::split, plans_.size()};
      for (int& peer : plan.peers) std::swap(peer, any_of(plan.peers, dice_));
      plan.peers.resize(1 + dice_.below(plan.peers.size()));
    }
    plan_traffic(plans_.emplace_back(std::move(plan)));
  }

  void plan_traffic(context_plan& plan) {
    const auto size = static_cast<int>(plan.peers.size());
    plan.collectives.resize(1 + dice_.below(5));
    for (planned_op& s : plan.collectives) {
      if (takes_all_paths_ && size > 1 && dice_.one_in(2)) {
        plan_one_step(s, size);
        continue;
      }
      s.steps.resize(1 + dice_.below(3));
      for (auto& step : s.steps) {
        for (std::size_t i = dice_.amount(12); i > 0 && size > 1; --i) {
          const int from = dice_.rank(size);
          step.push_back(random_message(from, (from + 1 + dice_.rank(size - 1)) % size));
        }
      }
    }
    for (rank_state& r : ranks_) r.contexts.push_back({&plan});
    const auto enqueue = [&](int rank, op_kind kind, std::uint32_t tag,
                             std::deque<planned_op>& ops) {
      rank_state& r = at(plan.peer_of(rank));
      r.queues.push_back({&r.contexts.back(), kind, tag, &ops});
    };
    for (int rank = 0; rank < size; ++rank) enqueue(rank, op_kind::all_reduce, 0, plan.collectives);
    for (std::uint32_t tag = 0; tag < plan.messages.size(); ++tag) {
      const int from = dice_.rank(size);
      const int to = dice_.rank(size);
      std::deque<planned_op>& sends = plan.messages[tag];
      sends.resize(dice_.below(5));
      for (planned_op& s : sends) s.steps = {{random_message(from, to)}};
      if (takes_all_paths_ && dice_.one_in(2)) {
        // Their frames then have equal headers, which is all that the fast path looks at.
        for (planned_op& s : sends) s.steps[0][0].size = 16;
      }
      enqueue(from, op_kind::send, tag, sends);
      enqueue(to, op_kind::recv, tag, sends);
    }
  }

  bool act(rank_state& r) {
    if (net_.is_dead(r.protocol.rank())) return false;
    if (r.on_fast_path != nullptr) {
      if (dice_.one_in(3)) return net_.write(r.protocol.rank(), dice_.rank(size_));
      return poll_fast_path(r) || (dice_.one_in(30) && leave_fast_path(r));
    }
    switch (dice_.below(8)) {
      case 0:
        return start(r, any_of(r.queues, dice_));
      case 1:
      case 2:
        return net_.write(r.protocol.rank(), dice_.rank(size_));
      case 3:
      case 4:
        return net_.read(r.protocol.rank(), dice_.rank(size_));
      case 5:
        return advance(r);
      case 6:
        return advance_context(r, any_of(r.contexts, dice_));
      default:
        if (!r.running.empty() && dice_.one_in(20))
          r.protocol.queries.query(any_of(r.running, dice_), 1);
        return dice_.one_in(20) && release_notices(r);
    }
  }

  bool release_notices(rank_state& r) {
    if (!r.protocol.peers.holds_notices()) return false;
    r.protocol.peers.release_notices();
    ++seen_.notices_released;
    return true;
  }

  /// Tries everything once, and returns whether anything could still happen.
  bool step_all() {
    bool progress = false;
    for (rank_state& r : ranks_) {
      if (net_.is_dead(r.protocol.rank())) continue;
      progress |= leave_fast_path(r);
      progress |= release_notices(r);
      for (queue& q : r.queues) {
        progress |= start(r, q);
        leave_fast_path(r);
      }
      progress |= net_.serve_all_links(r.protocol.rank());
      progress |= advance(r);
      for (held_context& h : r.contexts) progress |= advance_context(r, h);
    }
    return progress;
  }

  static bool advance_context(rank_state& r, held_context& h) {
    if (h.now == stage::unopened) return open_context(r, h);
    if (h.now == stage::forming && h.plan->has(r.protocol.rank())) {
      r.protocol.contexts.narrow(*h.ctx, h.plan->peers);
      h.now = stage::open;
      return true;
    }
    const auto unopened = [&](const held_context& child) {
      return child.plan->parent == h.plan && child.now == stage::unopened;
    };
    const auto unstarted = [&](const queue& q) { return q.held == &h && q.next < q.ops->size(); };
    const auto in_context = [&](const operation& op) { return op.source->held == &h; };
    const bool has_plans =
        h.now == stage::open && !h.leaving &&
        (std::ranges::any_of(r.contexts, unopened) || std::ranges::any_of(r.queues, unstarted));
    if (h.now == stage::done || has_plans || std::ranges::any_of(r.running, in_context))
      return false;
    r.protocol.contexts.leave(*std::exchange(h.ctx, nullptr));
    h.now = stage::done;
    return true;
  }

  /// Ranks open different keys in any order, but the contexts of one key in the same order.
  static bool open_context(rank_state& r, held_context& h) {
    const held_context& parent = r.find_held(h.plan->parent);
    if (parent.now == stage::done) {
      h.now = stage::done;
      return true;
    }
    const auto first = std::ranges::find_if(r.contexts, [&](const held_context& other) {
      return other.now == stage::unopened && other.plan->parent == h.plan->parent &&
             other.plan->key == h.plan->key;
    });
    if (parent.now != stage::open || parent.leaving || &*first != &h) return false;
    h.ctx = &r.protocol.contexts.open(*parent.ctx, h.plan->key);
    h.now = h.ctx->forming() ? stage::forming : stage::open;
    return true;
  }

  bool start(rank_state& r, queue& q) {
    if (q.held->now != stage::open || q.held->leaving || q.next == q.ops->size()) return false;
    // With one receive at a time, a cancelled one can be tried again for the same message.
    if (q.receiving && injected_.kind == fault::cancellation) return false;
    const bool is_clear = r.running.empty() && !r.protocol.sweeps.is_behind();
    operation& op = r.running.emplace_back();
    op.source = &q;
    op.plan = &(*q.ops)[q.next++];
    op.rank = q.held->ctx->ranks->rank();
    q.receiving = q.kind == op_kind::recv;
    if (!takes_all_paths_ || !try_fast_path(r, op, is_clear)) begin(r, op);
    return true;
  }

  static mesh::signature signature_of(const operation& op) {
    if (op.source->kind != op_kind::all_reduce) return {.kind = op_kind::send};
    return {.count = op.plan->odd_rank == op.rank ? 2U : 1U};
  }

  void begin(rank_state& r, operation& op) {
    const queue& q = *op.source;
    if (q.kind == op_kind::all_reduce) {
      r.protocol.operations.begin_collective(op, *q.held->ctx, signature_of(op));
    } else {
      const message& m = op.plan->steps[0][0];
      r.protocol.operations.begin_point_to_point(op, *q.held->ctx, signature_of(op),
                                                 q.kind == op_kind::recv ? m.from : m.to, q.tag);
    }
    if (op.plan->one_step && op.ctx != nullptr && !dice_.one_in(4)) {
      const bytes data = describe_one_step(op, op.all_at_once.collective);
      op.awaits_all_at_once = r.protocol.one_steps.start(op, op.all_at_once);
      if (op.awaits_all_at_once) return;
    }
    post_step(r, op);
    r.protocol.sends.send_check(op);
    r.protocol.operations.make_runnable(op);
  }

  /// Sets `c`, and returns the memory that it points to.
  static bytes describe_one_step(const operation& op, mesh::one_step_collective& c) {
    c = *op.plan->one_step;
    c.sig = signature_of(op);
    bytes data(c.size * op.source->held->plan->peers.size());
    for (const message& m : op.plan->steps[0]) {
      const auto place = static_cast<std::ptrdiff_t>(m.size) * m.to;
      if (m.from == op.rank) std::ranges::copy(random_bytes(m.size, m.seed), data.begin() + place);
    }
    c.data = data.data();
    c.stride = c.size;
    return data;
  }

  /// Called when the operation's one receive is done, or has been declined.
  void end_one_step(operation& op) {
    op.awaits_all_at_once = false;
    if (op.all_at_once.state == recording_receive::phase::idle) {
      ++seen_.one_steps_declined;
      return;
    }
    ++seen_.one_steps_done;
    for (const message& m : op.plan->steps[op.step++]) {
      require(m.to != op.rank || op.all_at_once.messages.at(static_cast<std::size_t>(m.from)) ==
                                     random_bytes(m.size, m.seed),
              "one receive for all gives right data");
    }
  }

  /// As in the library, only a send may take it while other operations run.
  bool try_fast_path(rank_state& r, operation& op, bool is_clear) {
    const queue& q = *op.source;
    mesh::context& ctx = *q.held->ctx;
    const std::vector<message>& messages = op.plan->steps[0];
    if (q.kind == op_kind::send) {
      const message& m = messages[0];
      if (!r.fast_path.send(ctx, signature_of(op), m.to, q.tag, random_bytes(m.size, m.seed)))
        return false;
      ++seen_.fast_sends;
      end(r, op);
      return true;
    }
    if (is_clear && q.kind == op_kind::recv &&
        r.fast_path.begin_receive(ctx, signature_of(op), messages[0].from, q.tag,
                                  messages[0].size)) {
      r.on_fast_path = &op;
    }
    if (mesh::one_step_collective c; is_clear && op.plan->one_step) {
      const bytes data = describe_one_step(op, c);
      op.sent_ahead = r.fast_path.begin_collective(ctx, c);
      if (op.sent_ahead) r.on_fast_path = &op;
    }
    return r.on_fast_path != nullptr;
  }

  bool poll_fast_path(rank_state& r) {
    std::vector<const std::byte*> payloads(static_cast<std::size_t>(size_));
    const mesh::ring_status status = r.fast_path.peek(payloads);
    if (status != mesh::ring_status::all_here)
      return status == mesh::ring_status::something_else && leave_fast_path(r);
    operation& op = *std::exchange(r.on_fast_path, nullptr);
    for (const message& m : op.plan->steps[0]) {
      if (m.to != op.rank) continue;
      const std::span payload(payloads[static_cast<std::size_t>(m.from)], m.size);
      require(std::ranges::equal(payload, random_bytes(m.size, m.seed)),
              "the fast path gives right data");
    }
    r.fast_path.finish(*op.source->held->ctx);
    ++(op.plan->one_step ? seen_.fast_collectives : seen_.fast_receives);
    end(r, op);
    return true;
  }

  bool leave_fast_path(rank_state& r) {
    if (r.on_fast_path == nullptr) return false;
    ++seen_.fast_paths_left;
    begin(r, *std::exchange(r.on_fast_path, nullptr));
    return true;
  }

  /// Gives `p` memory that holds `contents`, and is sometimes strided.
  mesh::buffer_cursor lay_out(part& p, const bytes& contents) {
    p.memory = contents;
    if (!takes_all_paths_ || !dice_.one_in(3)) return {p.memory.data(), p.memory.size()};
    const std::size_t seed = dice_.below(1 << 30);
    p.layout.emplace(dtype::uint8, random_shape(contents.size(), seed), seed + 1);
    p.memory = p.layout->image(contents);
    p.view = p.layout->cut_from(
        {tensor_view(p.memory.data(), dtype::uint8, p.layout->storage_shape()), nullptr});
    if (!p.view.is_contiguous()) ++seen_.scattered_buffers;
    return mesh::buffer_cursor(p.view);
  }

  void post_step(rank_state& r, operation& op) {
    for (const message& m : op.plan->steps[op.step++]) {
      if (m.from == op.rank && op.source->kind != op_kind::recv) {
        part& p = op.parts.emplace_back();
        r.protocol.sends.send_from(op, p.req, m.to, lay_out(p, random_bytes(m.size, m.seed)));
        seen_.rts_sent += mesh::is_rts(p.req.head.type) ? 1 : 0;
      }
      if (m.to == op.rank && op.source->kind != op_kind::send) {
        part& p = op.parts.emplace_back();
        op.expected.emplace_back(&p, m);
        r.protocol.matching.receive_into(op, p.req, m.from, lay_out(p, bytes(m.size)));
      }
    }
  }

  bool advance(rank_state& r) {
    if (!r.protocol.operations.has_runnable()) return false;
    auto& op = static_cast<operation&>(r.protocol.operations.take_runnable());
    if (op.ctx != nullptr && op.awaits_all_at_once) {
      if (op.one_step != nullptr) return true;
      end_one_step(op);
    }
    while (op.ctx != nullptr && op.requests.empty() && op.step < op.plan->steps.size())
      post_step(r, op);
    if (op.requests.empty() && op.checked() && !op.point_to_point())
      r.protocol.operations.finish(op);
    if (op.ctx == nullptr) end(r, op);
    return true;
  }

  void end(rank_state& r, operation& op) {
    require(op.requests.empty(), "an ended operation has let go of its buffers");
    for (const auto& [p, m] : op.expected) {
      require(op.failure || p->contents() == random_bytes(m.size, m.seed),
              "success means right data");
    }
    ++(op.failure ? seen_.failures : seen_.successes);
    const op_kind kind = op.source->kind;
    op.plan->outcomes[kind == op_kind::all_reduce ? op.rank : (kind == op_kind::recv ? 1 : 0)] =
        op.failure;
    op.source->receiving = false;
    // So that a late read of a buffer shows as wrong data, even without AddressSanitizer.
    for (part& p : op.parts) std::ranges::fill(p.memory, std::byte{0xEE});
    r.running.remove_if([&](const operation& other) { return &other == &op; });
  }

  void inject() {
    rank_state& r = any_of(ranks_, fault_dice_);
    held_context& h = any_of(r.contexts, fault_dice_);
    if (injected_.kind != fault::death) leave_fast_path(r);
    if (injected_.kind == fault::death) net_.kill(victim_ = r.protocol.rank());
    if (injected_.kind == fault::cancellation && !r.running.empty())
      cancel(r, any_of(r.running, fault_dice_));
    if (h.now != stage::open) return;
    if (injected_.kind == fault::mismatch) differ(r, h);
    if (injected_.kind == fault::early_leave) {
      h.leaving = true;
      allow_error(*h.plan, errc::closed);
      // It would wait for ever for the other end of these, which is its own to start.
      for (auto it = r.running.begin(); it != r.running.end();) {
        operation& op = *it++;
        if (op.source->held == &h && op.point_to_point() && op.peer == r.protocol.rank())
          cancel(r, op);
      }
    }
    // In the library a split forms only after all ranks have opened it, and an abort of its parent
    // then no longer concerns it. Here one may form sooner.
    const auto is_split = [](const context_plan& p) {
      return p.key.kind != mesh::context_kind::lane;
    };
    if (injected_.kind == fault::abort && std::ranges::none_of(plans_, is_split)) {
      r.protocol.failures.abort(*h.ctx, error(errc::aborted));
      allow_error(*h.plan, errc::aborted);
    }
  }

  /// Lets operations fail with `code` on `top` and the contexts beneath it.
  void allow_error(const context_plan& top, errc code) {
    for (context_plan& plan : plans_) {
      for (const context_plan* p = &plan; p != nullptr; p = p->parent) {
        if (p == &top) plan.allowed_errors.insert(code);
      }
    }
  }

  /// Gives the rank's next collective on that context another signature.
  static void differ(rank_state& r, held_context& h) {
    const queue& q = *std::ranges::find(r.queues, &h, &queue::held);
    if (q.next == q.ops->size() || h.plan->peers.size() == 1) return;
    (*q.ops)[q.next].odd_rank = h.ctx->ranks->rank();
    h.plan->allowed_errors.insert(errc::mismatch);
  }

  void cancel(rank_state& r, operation& op) {
    if (op.ctx == nullptr) return;
    const bool unmatched = op.source->kind == op_kind::recv &&
                           op.requests.front().state == mesh::request::phase::posted;
    r.protocol.operations.fail(op, error(errc::cancelled, "cancelled", {op.rank}));
    seen_.sends_cancelled_late += op.failure ? 0 : 1;
    planned_op& plan = *op.plan;
    if (unmatched) {
      --op.source->next;
    } else if (op.failure) {
      plan.cancelled = true;
    }
    end(r, op);
    if (unmatched) plan.outcomes.erase(1);
  }

  /// Checks that `e` has one of the causes that this run can explain.
  void check_outcome(const error& e, const planned_op& s, const context_plan& plan,
                     bool touches_victim) const {
    const bool explained =
        (s.cancelled && e == errc::cancelled) ||
        plan.allowed_errors.contains(static_cast<errc>(e.code().value())) ||
        (touches_victim && e == errc::peer_lost && plan.peer_of(e.ranks()[0]) == victim_);
    require(!e || explained, fmt::format("nothing fails without a cause, but: {}", e.message()));
  }

  void check_collectives(const context_plan& plan) const {
    for (const planned_op& s : plan.collectives) {
      bool reported = s.odd_rank < 0;
      for (const auto& [rank, e] : s.outcomes) {
        check_outcome(e, s, plan, plan.has(victim_));
        reported = reported || e == errc::mismatch;
        require(rank != s.odd_rank || e, "the rank that differs from all others cannot succeed");
      }
      require(reported, "a mismatched call itself reports it");
    }
  }

  void check_the_end() {
    for (rank_state& r : ranks_) {
      require(r.running.empty() || net_.is_dead(r.protocol.rank()), "every operation ends");
      require(!r.protocol.awaits_short_frames() || net_.is_dead(r.protocol.rank()),
              "every one-step receive is taken back");
    }
    net_.check_that_nothing_remains();
    for (context_plan& plan : plans_) {
      check_collectives(plan);
      for (auto& sends : plan.messages) {
        for (planned_op& s : sends) {
          const message& m = s.steps[0][0];
          for (const auto& outcome : s.outcomes) {
            check_outcome(outcome.second, s, plan,
                          plan.peer_of(m.from) == victim_ || plan.peer_of(m.to) == victim_);
          }
          if (injected_.kind == fault::cancellation)
            require(!s.outcomes[0] || s.outcomes[1], "a failed send fails its receive");
        }
      }
    }
  }

  dice dice_;
  dice fault_dice_;  // Apart from `dice_`, so that a run is the same until its fault comes.
  injection injected_;
  coverage& seen_;
  bool takes_all_paths_;
  int size_;
  int victim_ = -1;
  network net_;
  std::deque<context_plan> plans_;
  std::deque<rank_state> ranks_;
};

}  // namespace

std::size_t simulate_traffic(std::uint64_t seed, injection injected, coverage& seen) {
  return simulation(seed, injected, seen).run();
}

}  // namespace convene::test
