// `compile` is one errand. It compares the ranks' graphs, finds a communicator for each collective,
// and makes the runner.

#include <algorithm>
#include <map>

#include "comm/identity.hpp"
#include "comm/membership.hpp"
#include "graph/plan_handle.hpp"
#include "graph/printing.hpp"
#include "transfer/opening.hpp"

namespace convene::graphs {
namespace {

using comm::errand;
using detail::op_kind;

// Beneath the user's communicator come the errand's lane, the plan's, a group's and a run's; and
// beneath one that is given, the last two.
constexpr int lanes_of_a_plan = 4;
constexpr int lanes_of_a_group = 2;

struct compilation {
  const definition& source() const noexcept { return detail::graph_access::read(made.source); }

  transfer::proposal own;
  blueprint made;
  std::vector<std::uint64_t> pledges;  // By step: the sum of the members'.
  std::map<std::vector<int>, communicator> splits;
  plan result;
};

error check_depth(const comm::session& group, int more) {
  const int allowed = mesh::lane::max_depth - more;
  if (group.depth() <= allowed) return {};
  return core::failure(errc::limit_exceeded, "the lane may be nested only {} deep", allowed);
}

/// Its place among the members of a collective, or -1.
int place_in(const step& s, int rank) noexcept {
  const auto found = std::ranges::find(s.ranks, rank);
  return s.is_collective() && found != s.ranks.end() ? static_cast<int>(found - s.ranks.begin())
                                                     : -1;
}

bool is_whole(const std::vector<int>& ranks, int size) noexcept {
  return std::ssize(ranks) == size && std::ranges::is_sorted(ranks);
}

std::uint64_t pledge_of(const communicator& group, int rank) noexcept {
  return comm::scramble(comm::scramble(group.id()) + 1 + static_cast<std::uint64_t>(rank));
}

/// Whether the pledges are those of all the ranks of `group`, each once.
bool is_exactly(const communicator& group, std::uint64_t pledges) noexcept {
  for (int rank = 0; rank < group.size(); ++rank) pledges -= pledge_of(group, rank);
  return pledges == 0;
}

/// Only a collective's members know if it has been given a communicator, but all ranks must.
errand::task compare_groups(errand& e, compilation& c) {
  const auto& steps = c.source().steps;
  c.pledges.resize(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const communicator& given = steps[i]->group;
    if (given && place_in(*steps[i], e.rank) >= 0) c.pledges[i] = pledge_of(given, given.rank());
  }
  // The input's place carries a number that no other plan has, even on a later opening of the same
  // lane. The others cannot work it out, since they may not have heard from rank 0 directly.
  if (e.rank == 0) c.pledges[0] = comm::id_of_group(0, *e.lane()->lane);
  const tensor_view sums = c.pledges;
  co_await finish(e, e.start({op_kind::all_reduce, sums, sums, 0, {}}, {.control = true}));
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const step& s = *steps[i];
    if (place_in(s, e.rank) < 0 || c.pledges[i] == 0) continue;
    if (!is_exactly(s.group, c.pledges[i])) {
      std::vector<int> members = s.ranks;
      std::ranges::sort(members);
      throw exception(
          error(errc::mismatch,
                fmt::format("for {}, {} must all give one communicator of just them, or none",
                            name_step(s), core::name_ranks(members)),
                members));
    }
    const comm::session& given = *detail::group_of(s.group)->session;
    if (const error fault = check_depth(given, lanes_of_a_group)) transfer::refuse(e, fault);
  }
}

errand::task split_groups(errand& e, compilation& c) {
  const auto& steps = c.source().steps;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const step& s = *steps[i];
    if (!s.is_collective() || c.pledges[i] != 0 || is_whole(s.ranks, e.size)) continue;
    const auto entry = c.splits.try_emplace(s.ranks);
    if (!entry.second) continue;
    const int key = place_in(s, e.rank);
    detail::request args(op_kind::split, {}, {}, 0, {});
    comm::step& splitting =
        e.start(std::move(args).with_color(key < 0 ? -1 : 0, key), {.control = true});
    while (splitting.running != nullptr || splitting.result) co_await e.event();
    entry.first->second = std::move(std::get<0>(splitting.values));
    e.retire(splitting);
  }
}

/// Collectives with the same members in the same order share one.
void assign_groups(compilation& c, int rank) {
  blueprint& made = c.made;
  const auto& steps = c.source().steps;
  std::map<std::uint64_t, std::size_t> by_id;
  made.group_of.resize(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const step& s = *steps[i];
    if (place_in(s, rank) < 0) continue;
    const bool is_split = !s.group && !is_whole(s.ranks, made.home.size());
    const communicator& base = s.group ? s.group : is_split ? c.splits[s.ranks] : made.home;
    const auto [entry, is_new] = by_id.emplace(base.id(), made.groups.size());
    if (is_new) made.groups.push_back(is_split ? base : base.lane(made.home.id()));
    made.group_of[i] = entry->second;
  }
}

errand::task compile_script(errand& e, detail::compile_call& user, compilation& c) {
  co_await transfer::open_collective(e, c.own);
  co_await compare_groups(e, c);
  co_await split_groups(e, c);
  co_await transfer::meet(e);
  const std::function<void()> build = [&e, &c] {
    const auto host = std::static_pointer_cast<comm::engine>(e.host.shared_from_this());
    c.made.home = detail::membership::make_handle(host, host->open_lane(e.lane(), c.pledges[0]));
    assign_groups(c, e.rank);
    c.result = detail::plan_handle::make_plan(std::move(c.made));
  };
  co_await e.outside("making the plan", build);
  detail::result_of<plan>(user) = std::move(c.result);
}

}  // namespace
}  // namespace convene::graphs

namespace convene {

void detail::start(membership& target, compile_call& call, const asio::cancellation_slot& slot) {
  graphs::compilation c;
  c.made.source = std::move(call.source);
  c.made.driver = call.args.peer;
  c.made.stream = call.args.opts.stream;
  c.own.mismatch_breaks = false;
  try {
    c.own.refusal = graphs::check_depth(*target.session, graphs::lanes_of_a_plan);
    if (!c.own.refusal)
      c.own.refusal =
          graphs::check_complete(c.source(), c.made.driver, target.session->ranks->size());
    c.own.set_terms(
        fmt::format("rank {} as the driver\n{}", c.made.driver, graphs::listing(c.source())));
  } catch (const std::bad_alloc&) {
    c.own.refusal = core::out_of_memory();
  }
  target.engine->start_errand(
      *target.session, call, slot, [&call, begun = std::move(c)](comm::errand& e) mutable {
        return graphs::compile_script(e, call, e.keep<graphs::compilation>(std::move(begun)));
      });
}

}  // namespace convene
