#include "transfer/access.hpp"
#include "transfer/channel_end.hpp"
#include "transfer/protocol.hpp"

namespace convene::transfer {
namespace {

const manifest* known_shape(const channel_end& end) noexcept {
  return end.shape ? &*end.shape : nullptr;
}

/// Makes `end.shape` that of the value, and leaves `note` at the elements.
void read_small_manifest(core::decoder& note, bool bare, channel_end& end) {
  if (bare && end.shape) {
    access::set_metadata(*end.shape, nullptr, 0);
  } else {
    const manifest_head head = get_head(note);
    if (const error fault = head.check()) throw exception(fault);
    end.shape = get_body(note, head, known_shape(end));
  }
  if (end.shape->on_gpu() || end.shape->size_bytes() != note.remaining())
    raise_malformed("the elements are not those of the manifest");
}

/// Its tensors share one allocation.
bundle allocate_together(manifest m) {
  constexpr std::size_t alignment = 64;
  std::size_t space = m.size_bytes() + alignment * m.size();
  const auto block = std::make_shared_for_overwrite<std::byte[]>(space);  // NOLINT(*-c-arrays)
  void* place = block.get();
  std::vector<tensor> tensors;
  tensors.reserve(m.size());
  for (const manifest::entry& entry : m) {
    std::align(alignment, entry.size_bytes(), place, space);
    tensors.emplace_back(tensor_view(place, entry.dtype, entry.shape), block);
    place = static_cast<std::byte*>(place) + entry.size_bytes();
    space -= entry.size_bytes();
  }
  return access::assemble(std::move(m), std::move(tensors), -1);
}

/// Whether `terms` are nothing but targets in the order of `m`.
bool are_plain_targets(const intake& terms, const manifest& m) noexcept {
  const access::terms& t = access::terms_of(terms);
  return t.targets && !t.names && !t.max_bytes && !t.max_manifest_bytes &&
         access::have_equal_entries(t.targets->manifest(), m);
}

/// Returns whether `value` meets `terms`, which are null if it is only to be kept at hand.
bool unpack_small(core::decoder& note, channel_end& end, const intake* terms, bundle& value) {
  const manifest& m = *end.shape;
  const bool in_place = terms != nullptr && are_plain_targets(*terms, m);
  if (in_place) {
    access::copy_metadata(value = *access::terms_of(*terms).targets, m);
  } else {
    value = allocate_together(m);
  }
  for (const tensor& t : value.tensors())
    note.take(t.size_bytes()).copy(static_cast<char*>(t.data()), t.size_bytes());
  access::set_sender(value, end.writer);
  return in_place || (terms != nullptr && access::is_plain(*terms));
}

error other_readers(int rank, const channel_end& end) {
  return error(errc::mismatch,
               fmt::format("channel {} is read by {} on rank {}, but by others on rank {}", end.id,
                           core::name_ranks(end.readers), rank, end.writer),
               {std::min(rank, end.writer), std::max(rank, end.writer)});
}

enum class found {
  nothing,
  result,   // The read is done.
  at_hand,  // The value is the first of `channel_end::at_hand`.
  offer,    // The first note announces a large value.
};

/// Takes the first note, unless that is an offer.
found read_note(mesh::node& node, int rank, channel_end& end, const intake* terms, bundle& result) {
  mesh::line& trunk = *end.links.front().line;
  core::decoder note(trunk.first_note());
  const std::uint64_t kind = trunk.first_label();
  if (kind == large_note) return found::offer;
  found what = found::nothing;
  try {
    if (kind == small_note || kind == bare_note) {
      read_small_manifest(note, kind == bare_note, end);
      const bool is_result = unpack_small(note, end, terms, result);
      if (!is_result) end.at_hand.push_back({std::exchange(result, {}), {}});
      what = is_result ? found::result : found::at_hand;
      node.acknowledge(trunk, end.receipt_batch);
    } else if (kind == hello_note) {
      if (note.get<std::uint64_t>() != end.digest()) end.over = other_readers(rank, end);
      end.receipt_batch = note.get<std::uint64_t>() / 2;
    } else {
      if (kind == over_note) end.over = note.get_error();
      if (!end.over) raise_malformed("it is not about a channel");
    }
  } catch (const exception& e) {
    end.over = e.error();
  }
  node.drop_note(trunk);
  if (end.over) node.hang_up(*std::exchange(end.links, {}).front().line, end.over);
  return what;
}

void drop_first_at_hand(channel_end& end) {
  end.at_hand.pop_front();
  if (!end.writes.empty()) end.writes.front().who.wake();
}

/// Goes as far as it can without waiting.
found look(mesh::node& node, int rank, channel_end& end, const intake* terms, bundle& result) {
  while (end.at_hand.empty()) {
    if (rank == end.writer || end.over) return found::nothing;
    // The sweep of a broken lane, which ends the line and drops its notes, may be still to come.
    const mesh::line& trunk = *end.links.front().line;
    if (trunk.notes.empty() || (trunk.home != nullptr && trunk.home->broken)) return found::nothing;
    if (const found what = read_note(node, rank, end, terms, result); what != found::nothing)
      return what;
  }
  bundle& next = end.at_hand.front().value;
  if (terms == nullptr || !access::is_plain(*terms) || next.manifest().on_gpu())
    return found::at_hand;
  access::set_sender(result = std::move(next), end.writer);
  drop_first_at_hand(end);
  return found::result;
}

task take_on_branch(errand& e, errand& read, mesh::line& branch, channel_end& end,
                    const intake& terms, const clearance& targets, bundle& result) {
  e.take_line(branch);
  e.opts.progress = read.opts.progress;
  auto& offered = e.keep<manifest>();
  co_await hear_offer(e, terms, offered, known_shape(end));
  end.shape = offered;
  co_await take(e, offered, terms, targets, result);
  read.past_recall = true;
}

/// The read is `past_recall` afterwards, unless the writer has taken the value back.
task read_large(errand& e, channel_end& end, const intake& terms, const clearance& targets,
                bundle& result) {
  mesh::line& trunk = *end.links.front().line;
  e.node.drop_note(trunk);
  mesh::line* const branch = e.node.answer_branch(trunk);
  if (branch == nullptr) raise_malformed("a value has been announced, but not offered");
  const auto script = [&](errand& taker) {
    return take_on_branch(taker, e, *branch, end, terms, targets, result);
  };
  comm::step& taking = e.fork(script, true);
  while (taking.running != nullptr) co_await e.event();
  if (const error outcome = e.retire(taking); outcome && !is_withdrawal(outcome))
    throw exception(outcome);
}

task read_at_hand(errand& e, channel_end& end, const intake& terms, const clearance& targets,
                  bundle& result) {
  const auto& next = e.keep<channel_end::shared_value>(end.at_hand.front());
  const gift g{next.value, next.ready};
  co_await take_own(e, g, terms, targets, end.writer, result);
  drop_first_at_hand(end);
}

}  // namespace

attempt try_read(mesh::node& node, int rank, channel_end& end, const intake& terms,
                 bundle& result) {
  if (!end.reads.empty() || !end.is_reader(rank)) return attempt::needs_errand;
  const found what = look(node, rank, end, &terms, result);
  if (what == found::result) return attempt::done;
  const bool may_come =
      what == found::nothing && rank != end.writer && !end.over && !end.links.front().line->ended;
  return may_come ? attempt::needs_frames : attempt::needs_errand;
}

task read_value(errand& e, std::shared_ptr<channel_end> end, const intake& terms, clearance targets,
                bundle& result) {
  if (!end->is_reader(e.rank)) {
    refuse(e, errc::invalid_argument, "channel {} is read by {}", end->id,
           core::name_ranks(end->readers));
  }
  targets.require(e);
  channel_visit visit(e, *end, end->reads);
  e.awaited = [writer = end->writer] { return std::vector{writer}; };
  const bool is_writer = e.rank == end->writer;
  if (is_writer) e.watch_lane();
  while (!visit.is_first()) co_await e.event();

  while (!e.past_recall) {
    const found what = look(e.node, e.rank, *end, e.opts.progress ? nullptr : &terms, result);
    if (what == found::result) co_return;
    if (what == found::nothing) {
      if (end->over) throw exception(end->over);
      if (!is_writer && end->links.front().line->ended)
        throw exception(end->links.front().line->ended);
      if (!is_writer) visit.watch_lines();
      co_await e.event();
      continue;
    }
    // Otherwise a reader that polls would spoil every value that takes time.
    const bool polls = e.opts.timeout && e.opts.timeout->count() <= 0;
    if (polls) e.lift_deadline();
    if (what == found::at_hand) {
      co_await read_at_hand(e, *end, terms, targets, result);
      co_return;
    }
    co_await read_large(e, *end, terms, targets, result);
    if (polls && !e.past_recall && end->links.front().line->notes.empty())
      throw exception(error(errc::timed_out, "no value has been written", {end->writer}));
  }
}

}  // namespace convene::transfer
