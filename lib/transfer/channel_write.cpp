#include <algorithm>

#include "transfer/access.hpp"
#include "transfer/channel_end.hpp"
#include "transfer/protocol.hpp"

namespace convene::transfer {
namespace {

// A small value is copied in one go, at each end.
constexpr std::size_t max_small_bytes = std::size_t{30} << 10;
constexpr std::size_t max_small_tensors = 64;

task require_same_shape(errand& e, const manifest& fixed, const manifest& given) {
  const auto refuse_change = [&e](const auto& before, const auto& now) {
    refuse(e, errc::mismatch, "the channel's static shape has {}, but this value has {}", before,
           now);
  };
  if (fixed.size() != given.size())
    refuse_change(fmt::format("{} tensors", fixed.size()), given.size());
  if (fixed.on_gpu() != given.on_gpu()) {
    refuse_change(fmt::format("tensors {}", name_place(fixed.on_gpu())),
                  fmt::format("them {}", name_place(given.on_gpu())));
  }
  for (std::size_t i = 0; i < fixed.size(); ++i) {
    if (fixed.at(i) != given.at(i)) refuse_change(describe(fixed.at(i)), describe(given.at(i)));
    co_await e.pace(effort_per_tensor / 4);
  }
}

/// Also false once a reader has gone, which ends the channel.
bool has_room(mesh::node& node, channel_end& end) {
  bool room = end.at_hand.size() < end.settings.capacity;
  for (const channel_end::link& l : end.links) {
    // A line may hear that its lane has broken only after a sweep.
    const error& trouble = l.line->ended ? l.line->ended : l.line->home->broken;
    if (trouble && !end.over) end.give_up(node, trouble);
    room = room && l.unread() < end.settings.capacity;
  }
  return room && !end.over;
}

std::vector<int> slowest_readers(const channel_end& end) {
  std::vector<int> ranks;
  if (end.at_hand.size() >= end.settings.capacity) ranks.push_back(end.writer);
  for (const channel_end::link& l : end.links) {
    if (l.unread() >= end.settings.capacity) ranks.push_back(l.rank);
  }
  return ranks;
}

task await_room(errand& e, channel_end& end, const channel_visit& visit) {
  while (!has_room(e.node, end)) {
    if (end.over) throw exception(end.over);
    visit.watch_lines();
    co_await e.event();
  }
}

/// For a value of few tensors.
bool readers_have_entries(const channel_end& end, const manifest& m) noexcept {
  return end.shape_is_known || (end.last_small && access::have_equal_entries(*end.last_small, m));
}

bool is_small(const mesh::node& node, const channel_end& end, const manifest& m) {
  if (m.on_gpu() || m.size() > max_small_tensors) return false;
  const std::size_t bytes =
      manifest_head::of(m, readers_have_entries(end, m)).body_bytes() + m.size_bytes();
  return bytes <= max_small_bytes &&
         std::ranges::all_of(end.links, [&](const channel_end::link& l) {
           return node.can_afford(*l.line, sizeof(manifest_head) + bytes);
         });
}

/// For a value that has been given room.
void admit(int rank, channel_end& end, const bundle& value, const clearance& ready) {
  if (end.settings.static_shape && !end.shape) end.shape = value.manifest();
  if (!end.is_reader(rank)) return;
  end.at_hand.push_back({value, ready});
  if (!end.reads.empty()) end.reads.front().who.wake();
}

std::string_view bytes_of(const tensor& t) noexcept {
  return {static_cast<const char*>(t.data()), t.size_bytes()};
}

void write_small(mesh::node& node, channel_end& end, const bundle& value) {
  if (end.links.empty()) return;
  const manifest& m = value.manifest();
  const bool known = readers_have_entries(end, m);
  const bool bare = known && m.metadata().empty();
  const bool as_it_is = bare && m.size() == 1;
  end.note.clear();
  if (!bare) put_whole(end.note, m, manifest_head::of(m, known));
  for (const tensor& t : value.tensors().subspan(as_it_is ? 1 : 0)) end.note.append(bytes_of(t));
  const std::string_view note = as_it_is ? bytes_of(value.tensors()[0]) : end.note.bytes();
  for (channel_end::link& l : end.links) {
    node.tell_within_budget(*l.line, note, bare ? bare_note : small_note);
    ++l.small;
  }
  if (!known) end.last_small = m;
  end.shape_is_known = end.settings.static_shape;
}

/// Like a send, a write ends only once its bytes are in the kernel or the ring. Being cut short
/// cannot stop them, so from here on it fails only if a reader has gone.
task await_flush(errand& e, channel_end& end) {
  std::vector<mesh::flush_watch> watches(end.links.size());
  for (std::size_t i = 0; i < watches.size(); ++i) {
    watches[i].user = &e.as_user();
    e.node.watch_flush(*end.links[i].line, watches[i]);
    e.node.rely_on_queued(end.links[i].line->peer);
  }
  const auto is_lost = [](const mesh::flush_watch& w) { return !w.flushed && w.on->ended; };
  e.has_succeeded = [] { return true; };
  while (!std::ranges::all_of(watches, &mesh::flush_watch::flushed) &&
         std::ranges::none_of(watches, is_lost)) {
    co_await e.event();
  }
  if (const auto lost = std::ranges::find_if(watches, is_lost); lost != watches.end()) {
    e.has_succeeded = nullptr;
    if (!end.over) end.give_up(e.node, lost->on->ended);
    throw exception(end.over);
  }
}

/// A large value's place in one reader's capacity.
class large_slot {
 public:
  large_slot(channel_end& end, channel_end::link& l) noexcept : end_(end), link_(l) { ++l.large; }
  large_slot(const large_slot&) = delete;
  large_slot& operator=(const large_slot&) = delete;
  ~large_slot() {
    if (end_.links.empty()) return;
    --link_.large;
    if (!end_.writes.empty()) end_.writes.front().who.wake();
  }

 private:
  channel_end& end_;
  channel_end::link& link_;
};

task give_on_branch(errand& e, channel_end& end, channel_end::link& l, gift g) {
  const large_slot slot(end, l);
  e.take_line(e.node.dial_branch(*l.line));
  e.node.tell(*l.line, {}, large_note);
  co_await give(e, g);
}

/// Whether one has gone without the value, which ends the channel.
bool has_lost_a_reader(mesh::node& node, channel_end& end, std::span<comm::step* const> steps) {
  const auto lost = std::ranges::find_if(steps, [](const comm::step* s) {
    return s->result == errc::closed || s->result == errc::peer_lost;
  });
  if (lost != steps.end() && !end.over) end.give_up(node, (*lost)->result);
  return lost != steps.end();
}

/// Each reader takes it at its own pace, and one's refusal spares the others.
task write_large(errand& e, channel_end& end, gift g, channel_visit& visit) {
  end.last_small.reset();
  bool& begun = e.keep<bool>(end.is_reader(e.rank));
  g.accepted = &begun;
  e.reword = [&begun](const error& cause) { return begun ? cause : withdrawal(); };
  auto& steps = e.keep<std::vector<comm::step*>>();
  e.has_succeeded = [&steps, readers = end.links.size()] {
    return steps.size() == readers && std::ranges::none_of(steps, [](const comm::step* s) {
             return static_cast<bool>(s->result);
           });
  };
  for (channel_end::link& l : end.links) {
    const auto script = [&](errand& giver) {
      if (&l == &end.links.back()) giver.opts.progress = e.opts.progress;
      return give_on_branch(giver, end, l, g);
    };
    steps.push_back(&e.fork(script, true));
  }
  visit.pass();
  for (;;) {
    if (has_lost_a_reader(e.node, end, steps)) throw exception(end.over);
    if (std::ranges::none_of(steps, &comm::step::running)) break;
    co_await e.event();
  }
  for (const comm::step* s : steps) {
    if (s->result) throw exception(s->result);
  }
  end.shape_is_known = end.settings.static_shape;
}

}  // namespace

attempt try_write(comm::engine& host, mesh::node& node, int rank, channel_end& end,
                  const bundle& value) {
  const manifest& m = value.manifest();
  if (rank != end.writer || !end.writes.empty() || !is_small(node, end, m) ||
      (end.shape && !access::have_equal_entries(*end.shape, m))) {
    return attempt::needs_errand;
  }
  if (!has_room(node, end)) return end.over ? attempt::needs_errand : attempt::needs_frames;
  admit(rank, end, value, {});
  write_small(node, end, value);
  host.write_now();
  end.unflushed = !std::ranges::all_of(
      end.links, [&](const channel_end::link& l) { return node.is_flushed(*l.line); });
  if (end.unflushed) return attempt::needs_errand;
  for (const channel_end::link& l : end.links) node.rely_on_written(l.line->peer);
  return attempt::done;
}

task write_value(errand& e, std::shared_ptr<channel_end> end, const bundle& value,
                 clearance ready) {
  if (e.rank != end->writer)
    refuse(e, errc::invalid_argument, "channel {} has rank {} as its writer", end->id, end->writer);
  ready.require(e);
  channel_visit visit(e, *end, end->writes);
  if (std::exchange(end->unflushed, false)) {
    visit.pass();
    co_await await_flush(e, *end);
    co_return;
  }
  e.awaited = [raw = end.get()] { return slowest_readers(*raw); };
  if (end->links.empty()) e.watch_lane();
  while (!visit.is_first()) co_await e.event();
  const manifest& m = value.manifest();
  if (end->shape && !access::share_entries(*end->shape, m))
    co_await require_same_shape(e, *end->shape, m);
  co_await await_room(e, *end, visit);
  if (e.opts.progress && (end->links.empty() || is_small(e.node, *end, m))) {
    // Beforehand, since a hook that throws fails the write. A write that only polls has found room.
    if (e.opts.timeout && e.opts.timeout->count() <= 0) e.lift_deadline();
    co_await report_progress(e, m.size_bytes(), m.size_bytes());
    co_await await_room(e, *end, visit);
  }

  admit(e.rank, *end, value, ready);
  if (!end->links.empty() && !is_small(e.node, *end, m)) {
    const gift g{value, ready, end->shape_is_known};
    co_await write_large(e, *end, g, visit);
    co_return;
  }
  write_small(e.node, *end, value);
  visit.pass();
  co_await await_flush(e, *end);
}

}  // namespace convene::transfer
