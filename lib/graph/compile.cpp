// `compile` is one composed operation. It compares the ranks' graphs, finds a communicator for each
// collective, and makes the runner.

#include <algorithm>
#include <map>

#include "comm/comm_handle.hpp"
#include "comm/identity.hpp"
#include "graph/plan_handle.hpp"
#include "graph/printing.hpp"
#include "transfer/prologue.hpp"

namespace convene::graphs {
namespace {

using comm::composed_op;
using detail::op_kind;

// Four lanes nest under the user's communicator: the composed operation's, the plan's, a group's,
// and that of one run of a collective. Under a communicator given for a collective, the last two.
constexpr int lanes_of_a_plan = 4;
constexpr int lanes_of_a_group = 2;

/// The state of one `compile`, which the initiating thread hands to the composed operation.
struct compilation {
  const definition& source() const noexcept { return detail::graph_access::read(made.source); }

  transfer::prologue_args own;
  compiled_plan made;
  // By step: the sum of `membership_of` over the ranks that gave it a communicator, or 0 if none.
  std::vector<std::uint64_t> memberships;
  std::map<std::vector<int>, communicator> splits;  // By the ranks of a collective.
  plan result;
};

error check_depth(const comm::comm_state& comm, int more) {
  const int allowed = comm::comm_state::max_depth - more;
  if (comm.depth() <= allowed) return {};
  return core::failure(errc::limit_exceeded, "the lane may be nested only {} deep", allowed);
}

/// The index of `rank` among the members of a collective, or -1.
int index_among(const step& s, int rank) noexcept {
  const auto found = std::ranges::find(s.ranks, rank);
  return s.is_collective() && found != s.ranks.end() ? static_cast<int>(found - s.ranks.begin())
                                                     : -1;
}

/// Whether a collective has all the ranks in their own order, and so needs no split.
bool is_whole(const std::vector<int>& ranks, int size) noexcept {
  return std::ssize(ranks) == size && std::ranges::is_sorted(ranks);
}

std::uint64_t membership_of(const communicator& group, int rank) noexcept {
  return comm::scramble(comm::scramble(group.id()) + 1 + static_cast<std::uint64_t>(rank));
}

/// Whether `memberships` is the sum of `membership_of` over all the ranks of `group`, each once.
bool is_exactly(const communicator& group, std::uint64_t memberships) noexcept {
  for (int rank = 0; rank < group.size(); ++rank) memberships -= membership_of(group, rank);
  return memberships == 0;
}

/// Only a collective's members know whether it was given a communicator, but all ranks must know,
/// to make the same splits. So they sum their hashes, which also shows if the members disagree.
composed_op::task compare_groups(composed_op& op, compilation& c) {
  const auto& steps = c.source().steps;
  c.memberships.resize(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const communicator& given = steps[i]->group;
    if (given && index_among(*steps[i], op.rank) >= 0)
      c.memberships[i] = membership_of(given, given.rank());
  }
  // Step 0 is the input, so its entry is free to carry the id of the plan's lane. No other plan has
  // that id, even on a later opening of the same lane. The other ranks cannot compute it, since
  // they may have had no frame from rank 0 directly.
  if (op.rank == 0) c.memberships[0] = op.unique_lane_id();
  const tensor_view sums = c.memberships;
  co_await finish(op, op.start({op_kind::all_reduce, sums, sums, 0, {}}, {.via_mesh = true}));
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const step& s = *steps[i];
    if (index_among(s, op.rank) < 0 || c.memberships[i] == 0) continue;
    if (!is_exactly(s.group, c.memberships[i])) {
      std::vector<int> members = s.ranks;
      std::ranges::sort(members);
      throw exception(
          error(errc::mismatch,
                fmt::format("for {}, {} must all give one communicator of just them, or none",
                            name_step(s), core::name_ranks(members)),
                members));
    }
    const comm::comm_state& given = *detail::handle_of(s.group)->state;
    if (const error fault = check_depth(given, lanes_of_a_group)) transfer::fail(op, fault);
  }
}

composed_op::task split_groups(composed_op& op, compilation& c) {
  const auto& steps = c.source().steps;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const step& s = *steps[i];
    if (!s.is_collective() || c.memberships[i] != 0 || is_whole(s.ranks, op.size)) continue;
    const auto entry = c.splits.try_emplace(s.ranks);
    if (!entry.second) continue;
    const int key = index_among(s, op.rank);
    detail::op_args args(op_kind::split, {}, {}, 0, {});
    comm::sub_op& splitting =
        op.start(std::move(args).with_color(key < 0 ? -1 : 0, key), {.via_mesh = true});
    while (splitting.running != nullptr || splitting.result) co_await op.event();
    entry.first->second = std::move(std::get<0>(splitting.values));
    op.retire(splitting);
  }
}

/// Collectives with the same members in the same order share one communicator.
void assign_groups(compilation& c, int rank) {
  compiled_plan& made = c.made;
  const auto& steps = c.source().steps;
  std::map<std::uint64_t, std::size_t> by_id;
  made.group_of.resize(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const step& s = *steps[i];
    if (index_among(s, rank) < 0) continue;
    const bool is_split = !s.group && !is_whole(s.ranks, made.comm.size());
    const communicator& base = s.group ? s.group : is_split ? c.splits[s.ranks] : made.comm;
    const auto [entry, is_new] = by_id.emplace(base.id(), made.groups.size());
    if (is_new) made.groups.push_back(is_split ? base : base.lane(made.comm.id()));
    made.group_of[i] = entry->second;
  }
}

composed_op::task run_compile(composed_op& op, detail::compile_call& user, compilation& c) {
  co_await transfer::run_prologue(op, c.own);
  co_await compare_groups(op, c);
  co_await split_groups(op, c);
  co_await transfer::run_barrier(op);
  const std::function<void()> build = [&op, &c] {
    c.made.comm = detail::comm_handle::open_lane(op.engine.share(), op.lane(), c.memberships[0]);
    assign_groups(c, op.rank);
    c.result = detail::plan_handle::make_plan(std::move(c.made));
  };
  co_await op.upcall("making the plan", build);
  detail::result_of<plan>(user) = std::move(c.result);
}

}  // namespace
}  // namespace convene::graphs

namespace convene {

void detail::start(comm_handle& target, compile_call& call, const asio::cancellation_slot& slot) {
  graphs::compilation c;
  c.made.source = std::move(call.source);
  c.made.driver = call.args.peer;
  c.made.stream = call.args.opts.stream;
  c.own.mismatch_breaks = false;
  try {
    c.own.failure = graphs::check_depth(*target.state, graphs::lanes_of_a_plan);
    if (!c.own.failure)
      c.own.failure =
          graphs::check_complete(c.source(), c.made.driver, target.state->ranks->size());
    c.own.set_description(
        fmt::format("rank {} as the driver\n{}", c.made.driver, graphs::listing(c.source())));
  } catch (const std::bad_alloc&) {
    c.own.failure = core::out_of_memory();
  }
  comm::start_composed(*target.engine, *target.state, call, slot,
                       [&call, begun = std::move(c)](comm::composed_op& op) mutable {
                         return graphs::run_compile(op, call,
                                                    op.keep<graphs::compilation>(std::move(begun)));
                       });
}

}  // namespace convene
