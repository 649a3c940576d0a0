#include <algorithm>

#include "transfer/access.hpp"
#include "transfer/channel_end.hpp"
#include "transfer/offer_protocol.hpp"

namespace convene::transfer {
namespace {

// The limits of a small value, which each end copies without yielding.
constexpr std::size_t max_small_bytes = std::size_t{30} << 10;
constexpr std::size_t max_small_tensors = 64;

task require_same_shape(composed_op& op, const manifest& fixed, const manifest& given) {
  const auto fail_change = [&op](const auto& before, const auto& now) {
    fail(op, errc::mismatch, "the channel's static shape has {}, but this value has {}", before,
         now);
  };
  if (fixed.size() != given.size())
    fail_change(fmt::format("{} tensors", fixed.size()), given.size());
  if (fixed.on_gpu() != given.on_gpu()) {
    fail_change(fmt::format("tensors {}", name_place(fixed.on_gpu())),
                fmt::format("them {}", name_place(given.on_gpu())));
  }
  for (std::size_t i = 0; i < fixed.size(); ++i) {
    if (fixed.at(i) != given.at(i)) fail_change(describe(fixed.at(i)), describe(given.at(i)));
    co_await op.yield_if_due(cost_per_tensor / 4);
  }
}

/// Whether every reader has room for a value. If a stream has failed, this fails the channel.
bool has_room(channel_end& end) {
  bool room = end.local_values.size() < end.settings.capacity;
  for (const channel_end::remote_end& l : end.remote_ends) {
    if (l.stream.failure()) end.fail(l.stream.failure());
    room = room && l.unread() < end.settings.capacity;
  }
  return room && !end.failure;
}

/// The readers that have no room, for a timeout's message.
std::vector<int> slowest_readers(const channel_end& end) {
  std::vector<int> ranks;
  if (end.local_values.size() >= end.settings.capacity) ranks.push_back(end.writer);
  for (const channel_end::remote_end& l : end.remote_ends) {
    if (l.unread() >= end.settings.capacity) ranks.push_back(l.rank);
  }
  return ranks;
}

task await_room(composed_op& op, channel_end& end, const channel_op& queued) {
  while (!has_room(end)) {
    if (end.failure) throw exception(end.failure);
    queued.watch_streams();
    co_await op.event();
  }
}

/// Whether the readers know the entries of `m` already. `m` must be short, as this cannot yield.
bool readers_have_entries(const channel_end& end, const manifest& m) noexcept {
  return end.shape_is_known || (end.last_small && access::have_equal_entries(*end.last_small, m));
}

/// Whether a value can go in one inline message now. That depends on each link's credit too.
bool is_small(const channel_end& end, const manifest& m) {
  if (m.on_gpu() || m.size() > max_small_tensors) return false;
  const std::size_t bytes =
      manifest_head::of(m, readers_have_entries(end, m)).body_bytes() + m.size_bytes();
  return bytes <= max_small_bytes &&
         std::ranges::all_of(end.remote_ends, [&](const channel_end::remote_end& l) {
           return l.stream.has_credit(sizeof(manifest_head) + bytes);
         });
}

/// Call once there is room. Fixes the static shape, and queues `value` for this rank's own reads.
void admit(int rank, channel_end& end, const bundle& value, const readiness& ready) {
  if (end.settings.static_shape && !end.shape) end.shape = value.manifest();
  if (!end.is_reader(rank)) return;
  end.local_values.push_back({value, ready});
  if (!end.reads.empty()) end.reads.front().who.wake();
}

std::string_view bytes_of(const tensor& t) noexcept {
  return {static_cast<const char*>(t.data()), t.size_bytes()};
}

/// Queues the value's inline message on every stream. Requires `is_small`, if there are any.
void write_small(channel_end& end, const bundle& value) {
  if (end.remote_ends.empty()) return;
  const manifest& m = value.manifest();
  const bool known = readers_have_entries(end, m);
  const bool bare = known && m.metadata().empty();
  const detail::buffer_list& buffers = access::buffers_of(value);
  // Whether the tensor's own bytes are the whole message.
  const bool as_it_is = bare && m.size() == 1 && buffers.layout(0) == nullptr;
  end.message.clear();
  if (!bare) put_whole(end.message, m, manifest_head::of(m, known));
  for (std::size_t i = as_it_is ? 1 : 0; i < buffers.size(); ++i) {
    const std::size_t size = buffers[i].size_bytes();
    if (buffers.layout(i) == nullptr) {
      end.message.append(bytes_of(buffers[i]));
    } else {
      cursor_at(buffers, i).pack(end.message.extend(size), size);
    }
  }
  const std::string_view message = as_it_is ? bytes_of(buffers[0]) : end.message.bytes();
  for (channel_end::remote_end& l : end.remote_ends) {
    l.stream.send_on_credit(message, bare ? bare_label : small_label);
    ++l.small;
  }
  if (!known) end.last_small = m;
  end.shape_is_known = end.settings.static_shape;
}

/// Like a send, a small write ends only once its bytes are in the kernel or the ring. Queued bytes
/// cannot be taken back, so a cancellation or a timeout here still ends in success. The write
/// fails only if a reader's stream ends first.
task await_flush(composed_op& op, channel_end& end) {
  std::vector<comm::flush_watch> watches(end.remote_ends.size());
  for (std::size_t i = 0; i < watches.size(); ++i) {
    watches[i].user = &op;
    end.remote_ends[i].stream.watch_flush(watches[i]);
  }
  op.has_succeeded = [] { return true; };
  while (!std::ranges::all_of(watches, &comm::flush_watch::flushed) &&
         std::ranges::none_of(watches, comm::loss_of)) {
    co_await op.event();
  }
  if (const auto lost = std::ranges::find_if(watches, comm::loss_of); lost != watches.end()) {
    op.has_succeeded = nullptr;
    end.fail(*comm::loss_of(*lost));
    throw exception(end.failure);
  }
}

/// Counts a large value against one reader's capacity, for as long as this object lives.
class large_slot {
 public:
  large_slot(channel_end& end, channel_end::remote_end& l) noexcept : end_(end), remote_(l) {
    ++l.large;
  }
  large_slot(const large_slot&) = delete;
  large_slot& operator=(const large_slot&) = delete;
  ~large_slot() {
    if (end_.remote_ends.empty()) return;  // The channel has been closed, so `remote_` dangles.
    --remote_.large;
    if (!end_.writes.empty()) end_.writes.front().who.wake();
  }

 private:
  channel_end& end_;
  channel_end::remote_end& remote_;
};

task send_on_substream(composed_op& op, channel_end& end, channel_end::remote_end& l,
                       send_source src) {
  const large_slot slot(end, l);
  op.stream.adopt(l.stream.open_substream());
  l.stream.send({}, large_label);
  co_await offer_and_send(op, src);
}

/// Whether a reader has closed or been lost before getting the value. If so, fails the channel.
bool has_lost_a_reader(channel_end& end, std::span<comm::sub_op* const> sub_ops) {
  const auto lost = std::ranges::find_if(sub_ops, [](const comm::sub_op* sub) {
    return sub->result == errc::closed || sub->result == errc::peer_lost;
  });
  if (lost != sub_ops.end()) end.fail((*lost)->result);
  return lost != sub_ops.end();
}

/// Offers the value to each remote reader in a sub-operation of its own. If one reader rejects it,
/// the others still receive it, and then the write fails.
task write_large(composed_op& op, channel_end& end, send_source src, channel_op& queued) {
  end.last_small.reset();
  // Until some reader has accepted the value, a failure makes them all skip it. After that, those
  // that lack it get the error. A reader on this rank counts as having accepted it in `admit`.
  bool& begun = op.keep<bool>(end.is_reader(op.rank));
  src.accepted = &begun;
  op.error_for_peers = [&begun](const error& cause) { return begun ? cause : cancelled_write(); };
  auto& sub_ops = op.keep<std::vector<comm::sub_op*>>();
  op.has_succeeded = [&sub_ops, readers = end.remote_ends.size()] {
    return sub_ops.size() == readers && std::ranges::none_of(sub_ops, [](const comm::sub_op* sub) {
             return static_cast<bool>(sub->result);
           });
  };
  for (channel_end::remote_end& l : end.remote_ends) {
    const auto body = [&](composed_op& sender) {
      if (&l == &end.remote_ends.back()) sender.opts.progress = op.opts.progress;
      return send_on_substream(sender, end, l, src);
    };
    sub_ops.push_back(&op.fork(body, true));
  }
  // The value has its place on every stream, so the next write may start.
  queued.leave_queue();
  for (;;) {
    if (has_lost_a_reader(end, sub_ops)) throw exception(end.failure);
    if (std::ranges::none_of(sub_ops, &comm::sub_op::running)) break;
    co_await op.event();
  }
  for (const comm::sub_op* sub : sub_ops) {
    if (sub->result) throw exception(sub->result);
  }
  end.shape_is_known = end.settings.static_shape;
}

}  // namespace

fast_result try_write(comm::engine& engine, int rank, channel_end& end, const bundle& value) {
  const manifest& m = value.manifest();
  // Errors, queueing behind other writes, and large values are all left to `write_value`.
  if (rank != end.writer || !end.writes.empty() || !is_small(end, m) ||
      (end.shape && !access::have_equal_entries(*end.shape, m))) {
    return fast_result::needs_slow_path;
  }
  if (!has_room(end)) return end.failure ? fast_result::needs_slow_path : fast_result::needs_frames;
  admit(rank, end, value, {});
  write_small(end, value);
  engine.flush();
  // The value cannot be taken back. If a link is full, the slow path has only to wait for it.
  end.unflushed = !std::ranges::all_of(end.remote_ends, &comm::stream::confirm_flushed,
                                       &channel_end::remote_end::stream);
  return end.unflushed ? fast_result::needs_slow_path : fast_result::done;
}

task write_value(composed_op& op, std::shared_ptr<channel_end> end, const bundle& value,
                 readiness ready) {
  if (op.rank != end->writer)
    fail(op, errc::invalid_argument, "channel {} has rank {} as its writer", end->id, end->writer);
  ready.require(op);
  channel_op queued(op, *end, end->writes);
  if (std::exchange(end->unflushed, false)) {  // `try_write` has queued this very value.
    queued.leave_queue();
    co_await await_flush(op, *end);
    co_return;
  }
  op.awaited = [raw = end.get()] { return slowest_readers(*raw); };
  if (end->remote_ends.empty()) op.stream.watch_context();
  while (!queued.is_first()) co_await op.event();
  const manifest& m = value.manifest();
  if (end->shape && !access::share_entries(*end->shape, m))
    co_await require_same_shape(op, *end->shape, m);
  co_await await_room(op, *end, queued);
  if (op.opts.progress && (end->remote_ends.empty() || is_small(*end, m))) {
    // The hook runs before the value is sent, since a hook that throws must fail the write. A
    // timeout of 0 covers only the wait for room, which is over, so it must not expire in the hook.
    if (op.opts.timeout && op.opts.timeout->count() <= 0) op.clear_deadline();
    co_await report_progress(op, m.size_bytes(), m.size_bytes());
    co_await await_room(op, *end, queued);
  }

  admit(op.rank, *end, value, ready);
  if (!end->remote_ends.empty() && !is_small(*end, m)) {
    const send_source src{value, ready, end->shape_is_known};
    co_await write_large(op, *end, src, queued);
    co_return;
  }
  write_small(*end, value);
  queued.leave_queue();
  co_await await_flush(op, *end);
}

}  // namespace convene::transfer
