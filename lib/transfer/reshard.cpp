// `reshard`. Every rank announces the boxes that it holds to all. Each then plans only what it
// wants itself, and sends each source its requests. That exchange ends on no rank before all have
// planned, so an error is found before anything is written. The parts then move as a bundle's
// tensors do.

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include <convene/reshard.hpp>

#include "comm/comm_handle.hpp"
#include "core/sorted_set.hpp"
#include "tensor/overlap.hpp"
#include "transfer/access.hpp"
#include "transfer/chunks.hpp"
#include "transfer/prologue.hpp"
#include "transfer/reshard_messages.hpp"

namespace convene::transfer {
namespace {

using detail::buffer_list;
using shard_span = std::span<const detail::shard>;

// How many peers a rank sends to at once, and how many it receives from. It bounds the packs.
constexpr std::size_t peers_at_once = 4;

/// What the initiating thread hands to the composed operation.
struct checked_shards {
  prologue_args own;
  readiness sources;
  readiness targets;
  std::vector<bool> is_filled;  // For each wanted box: it is the very view that this rank holds.
};

kernels::region region_of(const detail::shard& s, bool is_written) noexcept {
  return {s.local.data(), kernels::layout_of(s.local), s.local.size_bytes(), is_written};
}

std::vector<bool> find_filled(shard_span have, shard_span want) {
  std::unordered_multimap<const void*, const detail::shard*> by_address;
  for (const detail::shard& held : have) by_address.emplace(held.local.data(), &held);
  std::vector<bool> is_filled(want.size());
  for (std::size_t i = 0; i < want.size(); ++i) {
    if (want[i].local.empty()) continue;
    const auto [first, last] = by_address.equal_range(want[i].local.data());
    is_filled[i] = std::any_of(first, last, [&wanted = want[i]](const auto& entry) {
      const detail::shard& held = *entry.second;
      return held.name == wanted.name && place_of(held) == place_of(wanted) &&
             kernels::is_same_memory(region_of(held, false), region_of(wanted, false));
    });
  }
  return is_filled;
}

void require_writable(shard_span have, shard_span want, const std::vector<bool>& is_filled) {
  std::vector<kernels::region> regions;
  regions.reserve(want.size() + have.size());
  for (std::size_t i = 0; i < want.size(); ++i) {
    regions.push_back(region_of(want[i], !is_filled[i]));
    if (is_filled[i] || !(want[i].is_read_only || kernels::overlaps_itself(regions.back().strided)))
      continue;
    core::raise(errc::invalid_argument, "the wanted box of {} {}", quote(want[i].name),
                want[i].is_read_only ? "is read-only" : "has elements that share memory");
  }
  for (const detail::shard& held : have) regions.push_back(region_of(held, false));
  const auto clash = kernels::find_overlap(regions, kernels::ties::allowed);
  if (!clash) return;
  const bool is_held = clash->second >= want.size();
  core::raise(errc::invalid_argument, "the wanted box of {} overlaps the {} box of {} in memory",
              quote(want[clash->first].name), is_held ? "held" : "wanted",
              quote(is_held ? have[clash->second - want.size()].name : want[clash->second].name));
}

readiness prepare_shards(const comm::engine& engine, shard_span boxes, const options& opts) {
  if (boxes.empty() || boxes.front().local.device().is_host()) return {};
  buffer_list views;
  for (const detail::shard& s : boxes) views.push_back(s.local, s.is_read_only);
  readiness ready = prepare_tensors(engine, views, opts);
  if (ready.failure) throw exception(ready.failure);
  return ready;
}

checked_shards check_shards(const comm::engine& engine, const detail::reshard_call& call) {
  checked_shards checked;
  try {
    const shard_span have = access::boxes_of(call.have);
    const shard_span want = access::boxes_of(call.want);
    checked.is_filled = find_filled(have, want);
    require_writable(have, want, checked.is_filled);
    checked.sources = prepare_shards(engine, have, call.args.opts);
    checked.targets = prepare_shards(engine, want, call.args.opts);
  } catch (const std::exception&) {
    checked.own.failure = core::to_error(std::current_exception());
  }
  return checked;
}

/// Sends `sizes[r]` bytes of `own` to each rank r, or all of it to every rank if `sizes` is empty.
/// `own` must last as long as `op`, and so do the messages in `received`.
task exchange_messages(composed_op& op, std::string_view own, std::vector<std::size_t> sizes,
                       std::vector<std::string_view>& received) {
  const bool to_all = sizes.empty();
  const auto& said = op.keep<std::vector<std::size_t>>(to_all ? std::vector{own.size()} : sizes);
  auto& heard = op.keep<std::vector<std::size_t>>(static_cast<std::size_t>(op.size));
  co_await finish(op,
                  op.start({to_all ? op_kind::all_gather : op_kind::all_to_all, said, heard, 0, {}},
                           {.via_mesh = true}));
  if (std::ranges::max(heard) > manifest::max_data_bytes / heard.size())
    raise_malformed("its list of boxes is impossibly long");
  const std::span<std::byte> all = op.scratch(std::reduce(heard.begin(), heard.end()));
  detail::op_args args(to_all ? op_kind::all_gather_v : op_kind::all_to_all_v,
                       bytes_at(own.data(), own.size()), bytes_at(all.data(), all.size()), 0, {});
  args.extras.edit().send_counts = std::move(sizes);
  args.extras.edit().recv_counts = heard;
  co_await finish(op, op.start(std::move(args), {.via_mesh = true}));
  std::string_view rest(reinterpret_cast<const char*>(all.data()), all.size());
  for (const std::size_t size : heard) {
    received.push_back(rest.substr(0, size));
    rest.remove_prefix(size);
  }
}

/// What the ranks have said of each tensor. Its names point into the call and the messages.
class catalogue {
 public:
  struct entry {
    tensor_facts facts;
    int rank;  // The first rank that has named it.
    bool is_wanted;
    holdings held = {};  // Empty unless this rank wants some of it.
  };

  /// Throws `exception` if `facts` differ from what is known of the tensor. Note wishes first.
  entry& note(std::string_view name, const tensor_facts& facts, int rank, bool wants) {
    entry& known = entries.try_emplace(name, entry{facts, rank, wants}).first->second;
    if (known.facts == facts) return known;
    throw exception(
        error(errc::mismatch,
              fmt::format("rank {} {} {} as {}, but rank {} {} it as {}", known.rank,
                          known.is_wanted ? "wants" : "has", quote(name), to_text(known.facts),
                          rank, wants ? "wants" : "has", to_text(facts)),
              core::sorted_set(std::vector{known.rank, rank})));
  }

  std::unordered_map<std::string_view, entry> entries;
  bool is_any_held_on_gpu = false;
};

/// For each rank, the parts that go to it or come from it, in the order of the receiver's requests.
using parts_by_rank = std::vector<buffer_list>;

void add_part(const composed_op& op, buffer_list& parts, const detail::shard& whole,
              const box& place) {
  parts.push_back(kernels::box_of(whole.local, place.offset_in(place_of(whole)), place.extents()),
                  false);
  const kernels::layout* const layout = parts.layout(parts.size() - 1);
  if (layout == nullptr || whole.local.device().is_host()) return;
  if (const error e = op.engine.offloader.check_on_gpu(*layout, "a part of " + quote(whole.name)))
    fail(op, e);
}

task announce_boxes(composed_op& op, shard_span have, shard_span want, catalogue& tensors) {
  for (const detail::shard& wanted : want) {
    tensors.note(wanted.name, tensor_facts::of(wanted), op.rank, true);
    co_await op.yield_if_due(cost_per_tensor);
  }
  auto& own = op.keep<core::encoder>();
  for (const detail::shard& held : have) {
    put_announcement(own, held);
    co_await op.yield_if_due(cost_per_tensor);
  }
  std::vector<std::string_view> messages;
  co_await exchange_messages(op, own.bytes(), {}, messages);
  for (int rank = 0; rank < op.size; ++rank) {
    core::decoder message(messages[static_cast<std::size_t>(rank)]);
    for (std::uint32_t index = 0; message.remaining() > 0; ++index) {
      const announced_box said = get_announcement(message);
      catalogue::entry& known = tensors.note(said.name, said.facts, rank, false);
      tensors.is_any_held_on_gpu |= said.facts.on_gpu;
      if (known.is_wanted && said.place.elements() > 0) known.held.add({said.place, rank, index});
      co_await op.yield_if_due(cost_per_tensor);
    }
  }
  for (auto& named : tensors.entries) {
    named.second.held.sort();
    co_await op.yield_if_due(cost_per_tensor * (1 + named.second.held.size()));
  }
}

/// Appends to `requests` and `incoming`, which are by rank.
task plan_box(composed_op& op, reshard_planner& planner, const detail::shard& wanted,
              const holdings& held, std::vector<core::encoder>& requests, parts_by_rank& incoming) {
  std::vector<held_box> parts;
  if (const auto gap = planner.plan(held, place_of(wanted), size_of(wanted.local.dtype()), parts)) {
    fail(op, errc::mismatch, "the elements {} of {} are wanted, but no rank has them",
         to_text(*gap), quote(wanted.name));
  }
  for (const held_box& part : parts) {
    put_request(requests[static_cast<std::size_t>(part.rank)], part);
    add_part(op, incoming[static_cast<std::size_t>(part.rank)], wanted, part.place);
    co_await op.yield_if_due(4 * cost_per_tensor);
  }
  co_await op.yield_if_due(cost_per_tensor + 128 * held.near(place_of(wanted)).size());
}

task exchange_requests(composed_op& op, const std::vector<core::encoder>& requests, shard_span have,
                       parts_by_rank& outgoing) {
  auto& joined = op.keep<core::encoder>();
  std::vector<std::size_t> sizes;
  sizes.reserve(requests.size());
  for (const core::encoder& to_one : requests) {
    joined.append(to_one.bytes());
    sizes.push_back(to_one.bytes().size());
    co_await op.yield_if_due(sizes.back());
  }
  std::vector<std::string_view> messages;
  co_await exchange_messages(op, joined.bytes(), sizes, messages);
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (core::decoder message(messages[rank]); message.remaining() > 0;) {
      const held_box part = get_request(message, have);
      add_part(op, outgoing[rank], have[part.index], part.place);
      co_await op.yield_if_due(4 * cost_per_tensor);
    }
  }
}

task copy_own_parts(composed_op& op, const buffer_list& to, const buffer_list& from) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    co_await copy_elements(op, cursor_at(to, i), cursor_at(from, i));
    co_await op.yield_if_due(cost_per_tensor / 4);
  }
}

/// Starts a rank's sends, or its receives, a few peers at a time. Each rank sends to the ranks
/// ahead of it, and receives from those behind it, nearest first. So the transfers at the least
/// distance that is left are always running at both their ends.
class peer_schedule {
 public:
  peer_schedule(op_kind kind, const parts_by_rank& parts, const readiness& ready,
                int first_distance)
      : kind_(kind), parts_(parts), ready_(ready), distance_(first_distance) {}

  /// Returns whether any transfer is still running.
  bool advance(composed_op& op) {
    std::erase_if(running_, [](const comm::sub_op* sub) { return !sub->running && !sub->result; });
    for (; distance_ < op.size && running_.size() < peers_at_once; ++distance_) {
      const int peer =
          (op.rank + (kind_ == op_kind::send ? distance_ : op.size - distance_)) % op.size;
      const buffer_list& parts = parts_[static_cast<std::size_t>(peer)];
      if (parts.empty()) continue;
      running_.push_back(&op.fork([&](composed_op& mover) {
        return move_elements(mover, parts, route::on_lane(kind_, peer), ready_);
      }));
    }
    return !running_.empty();
  }

 private:
  op_kind kind_;
  const parts_by_rank& parts_;
  const readiness& ready_;
  int distance_;
  std::vector<comm::sub_op*> running_;
};

task move_parts(composed_op& op, const parts_by_rank& outgoing, const parts_by_rank& incoming,
                const checked_shards& checked) {
  const auto own = static_cast<std::size_t>(op.rank);
  // Only a backend can copy device memory, so on a GPU a rank sends to itself.
  const bool copies = !incoming[own].empty() && incoming[own][0].device().is_host();
  if (copies)
    op.fork(
        [&](composed_op& copier) { return copy_own_parts(copier, incoming[own], outgoing[own]); });
  peer_schedule sends(op_kind::send, outgoing, checked.sources, copies ? 1 : 0);
  peer_schedule receives(op_kind::recv, incoming, checked.targets, copies ? 1 : 0);
  for (;;) {
    const bool is_sending = sends.advance(op);
    if (!receives.advance(op) && !is_sending) co_return;
    co_await op.event();
  }
}

task run_reshard(composed_op& op, const detail::reshard_call& call, checked_shards& checked) {
  co_await run_prologue(op, checked.own);
  const shard_span have = access::boxes_of(call.have);
  const shard_span want = access::boxes_of(call.want);
  auto& tensors = op.keep<catalogue>();
  co_await announce_boxes(op, have, want, tensors);

  const auto ranks = static_cast<std::size_t>(op.size);
  auto& incoming = op.keep<parts_by_rank>(ranks);
  auto& outgoing = op.keep<parts_by_rank>(ranks);
  std::vector<core::encoder> requests(ranks);
  reshard_planner planner(op.rank, op.size);
  for (std::size_t i = 0; i < want.size(); ++i) {
    if (checked.is_filled[i]) continue;
    co_await plan_box(op, planner, want[i], tensors.entries.at(want[i].name).held, requests,
                      incoming);
  }
  co_await exchange_requests(op, requests, have, outgoing);
  // A source learns only from the requests whether its GPU can copy the parts.
  if (tensors.is_any_held_on_gpu) co_await run_barrier(op);
  co_await move_parts(op, outgoing, incoming, checked);
}

}  // namespace
}  // namespace convene::transfer

void convene::detail::start(comm_handle& target, reshard_call& call,
                            const asio::cancellation_slot& slot) {
  comm::start_composed(*target.engine, *target.state, call, slot,
                       [&call, checked = transfer::check_shards(*target.engine, call)](
                           comm::composed_op& op) mutable {
                         return transfer::run_reshard(
                             op, call, op.keep<transfer::checked_shards>(std::move(checked)));
                       });
}
