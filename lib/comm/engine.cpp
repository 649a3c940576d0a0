#include "comm/engine.hpp"

#include <algorithm>

#include <asio/post.hpp>

#include "comm/comm_op.hpp"

namespace convene::comm {
namespace {

// One poll advances several small operations, so that their frames share a system call. Each counts
// as its number of elements plus `op_weight`, so there are at most 16.
constexpr std::size_t advance_bytes = std::size_t{64} << 10;
constexpr std::size_t op_weight = advance_bytes / 16;

/// Is queued with the handlers, since the log's sink is a user's function.
class deferred_warning final : public detail::completion {
 public:
  deferred_warning(core::logger log, std::string text) noexcept
      : log_(std::move(log)), text_(std::move(text)) {}

  void complete() override {
    log_(log_level::warning, "{}", text_);
    delete this;
  }
  void destroy() noexcept override { delete this; }

 private:
  core::logger log_;
  std::string text_;
};

}  // namespace

std::shared_ptr<engine> engine::create(const asio::any_io_executor& executor,
                                       const engine_settings& given,
                                       std::shared_ptr<backend> data_backend,
                                       std::shared_ptr<link::local_hub> hub,
                                       std::span<const int> local_peers) {
  auto self = core::make_fork_safe<engine>(executor, given);
  self->bind_to_process();
  const bool spins = given.cuda_device || std::ssize(local_peers) < given.size;
  self->attach(spins ? given.spin : std::chrono::nanoseconds(0));
  self->add_links(link::make_local_transport(self->protocol, std::move(hub), given.rank,
                                             self->sleeper.make_waker()),
                  local_peers);
  if (data_backend)
    self->offloader.open(std::move(data_backend), self->sleeper.make_waker(),
                         local_peers.size() > 1);
  return self;
}

engine::engine(const asio::any_io_executor& executor, const engine_settings& given)
    : progress_loop(executor),
      settings(given),
      protocol(given.rank, given.size, mesh::limits::for_size(given.size), pool),
      links(protocol),
      offloader(*this),
      comms(*this),
      calls(*this),
      fast(protocol),
      linger(protocol, links, given.liveness, [this] {
        sleeper.unwatch_all();
        links.clear();
        offloader.close();
      }) {}

void engine::add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers) {
  const int fd = transport->descriptor();
  links.add(std::move(transport), peers);
  if (fd >= 0) sleeper.watch(fd);
}

std::shared_ptr<detail::cancel_state> engine::initiate(const comm_state& comm,
                                                       detail::comm_call& call,
                                                       asio::cancellation_slot& slot) noexcept try {
  if (settings.reporter && !call.args.internal)
    settings.reporter->start(call, describe(comm, call));
  return connect(slot, detail::terminal_or_partial);
} catch (const std::bad_alloc&) {
  call.result = core::out_of_memory();
  return nullptr;
}

void engine::fail_unusable(detail::completion& call) const {
  if (stopped()) return call.destroy();
  call.result = error(errc::invalid_argument,
                      "the communicator belongs to the parent of this forked process");
  const auto destroy = [](detail::completion* uncalled) { uncalled->destroy(); };
  asio::post(executor(), [owned = std::unique_ptr<detail::completion, decltype(destroy)>(
                              &call)]() mutable { owned.release()->complete(); });
}

bool engine::step(core::time_point now) {
  tick(now);
  return poll();
}

bool engine::poll() {
  if (fast.is_taken()) {
    const bool reads_links = fast.reads_links();
    if (!fast.poll()) return false;
    // Ring space that the fast path frees can be announced with the next write. A peer waits for
    // that space only if it has more frames in the ring, and reading those announces it.
    if (reads_links || protocol.peers.has_writers()) end_entry();
    return true;
  }
  if (failure_) return false;
  // Acks are delayed while operations follow each other closely.
  bool progress = is_idle() && protocol.inlines.has_acks_due();
  if (progress) {
    protocol.inlines.send_acks();
    links.write();
  }
  // A frame that is read before its receive is posted must be copied, so runnable operations go
  // first. Every fourth such poll reads anyway, so that reading is not starved.
  if (!protocol.operations.has_runnable() || ++reads_skipped_ % 4 == 0) progress |= links.read();
  // Single-copy reads give way to other work, which peers may await, in three polls out of four.
  if (protocol.receives.has_remote_reads() &&
      ((!progress && !protocol.operations.has_runnable()) || ++remote_reads_skipped_ % 4 == 0)) {
    protocol.receives.read_remote();
    progress = true;
  }
  if (comms.is_behind()) [[unlikely]] {
    protocol.sweeps.is_behind() ? protocol.sweeps.sweep() : comms.sweep();
    core::merge_freed_blocks();
    progress = true;
  }
  progress |= advance_runnable();
  if (offloader.is_open()) {
    progress |= offloader.poll();
    progress |= comms.poll_closing();
  }
  progress |= links.write();
  if (std::exchange(awaits_uncork_, false) || progress) linger.update(is_idle());
  return progress;
}

bool engine::advance_runnable() {
  std::size_t work = 0;
  for (stops_advancing_ = false;
       work < advance_bytes && !stops_advancing_ && protocol.operations.has_runnable();) {
    auto& op = static_cast<comm_op&>(protocol.operations.take_runnable());
    work += op_weight + std::max(op.call.args.in.count, op.call.args.out.count);
    op.advance();
  }
  return work > 0;
}

void engine::tick(core::time_point now) {
  if (failure_) return;
  const bool has_checked = links.check_if_due(now, linger.is_draining());
  // Reading frames can free many blocks too, such as those kept for lanes that a peer opens late.
  if (has_checked) core::merge_freed_blocks();
  if (has_checked) log_warnings();
  if (has_checked &&
      !(fast.may_stay(now) && operations.empty() && !protocol.inlines.has_acks_due())) {
    // A run of fast-path operations reads only some links, and a run of fast-path sends reads none.
    const bool has_unread_links = comms.operations() == 0;
    run_entry([&] {
      protocol.inlines.send_acks();
      if (has_unread_links) links.read();
      linger.end_delivered(now, is_idle());
    });
  }
  if (links.are_notices_due(now)) run_entry([this] { links.release_notices(); });
  progress_loop::tick(now);
  if (operations.empty()) linger.expire(now);
}

void engine::log_warnings() {
  for (std::string& text : protocol.quotas.take_warnings())
    complete(*new deferred_warning(settings.log, std::move(text)));
}

bool engine::busy() const {
  if (failure_) return false;
  return fast.is_taken() || progress_loop::busy() || awaits_uncork_ || linger.is_active() ||
         protocol.inlines.has_acks_due() || protocol.peers.holds_notices() || comms.is_behind() ||
         comms.awaits_teardowns();
}

core::time_point engine::next_deadline() const {
  auto next = operations.empty() ? linger.deadline() : progress_loop::next_deadline();
  // While a call waits on the fast path, the backend has no work, and `poll` does not poll it.
  if (offloader.is_open() && !fast.is_taken())
    next = std::min(next, offloader.dispatcher().next_poll());
  next = std::min(next, links.notices_due());
  return linger.awaits_kernel() ? std::min(next, links.next_check()) : next;
}

bool engine::prepare_to_sleep(core::time_point now) {
  if (failure_) return true;
  // The engine may sleep only after a full poll has found nothing to read or write. So this entry
  // moves a fast-path call to the slow path and sends the acks, and the poller polls again.
  if (fast.is_taken() || protocol.inlines.has_acks_due()) {
    run_entry([this] { protocol.inlines.send_acks(); });
    return false;
  }
  // With no operation left, `run()` may return, and nothing would send the notices later.
  if (links.are_notices_due(now) || (protocol.peers.holds_notices() && operations.empty())) {
    run_entry([this] { links.release_notices(); });
    return false;
  }
  if (comms.is_behind() || !progress_loop::prepare_to_sleep(now)) return false;
  if (linger.has_sent_last_frames()) links.check_soon();
  return links.prepare_to_sleep() && !protocol.operations.has_runnable() &&
         !protocol.receives.has_remote_reads() &&
         (!offloader.is_open() || offloader.dispatcher().prepare_to_sleep());
}

void engine::wake() {
  links.wake();
  if (offloader.is_open()) offloader.dispatcher().wake();
}

void engine::stop() {
  if (failure_) return discard();
  run_entry([this] { offloader.cancel_all(); });
  while (!operations.empty())
    run_entry([this] { operations.oldest().cancel(async::cancel_reason::stopped); });
  while (!comms.groups().empty()) run_entry([this] { comms.close_some(); });
  linger.close_links();
}

/// The exception, which is nearly always a failed allocation, may have left the protocol or an
/// operation half changed, so nothing is repaired. The links are closed after one last frame, which
/// peers treat as the loss of this rank, and every object is destroyed through the list that owns
/// it. This frees much memory, and needs none except to cancel a backend's work, which is retried.
void engine::fail(const error& cause) noexcept {
  if (!has_failed_.exchange(true, std::memory_order_relaxed)) {
    failure_ = cause;
    sleeper.unwatch_all();
    if (cause == errc::limit_exceeded) links.write_last(mesh::frames::out_of_memory{});
    links.clear();
    linger.discard();
    fast.discard();
    offloader.fail_all(cause);
  }
  // A user's function may be using its operation, so the last `end_upcall` calls this again.
  if (upcalls_ == 0) discard();
}

core::time_point engine::start_clock(detail::comm_call& call) noexcept {
  const core::time_point now = core::clock::now();
  detail::convert_deadline(call.args.opts, now);
  return now;
}

/// For a call on a failed engine, or one whose initiation ran out of memory. The latter fails the
/// engine: a collective that cannot start takes no sequence number, so no later one may run.
void engine::fail_at_start(detail::comm_call& call) noexcept {
  if (failure_ && call.args.kind == detail::op_kind::close) return calls.conclude(call);
  fail(std::exchange(call.result, {}));
}

void engine::discard() noexcept {
  // Newest first, since a sub-operation uses what its parent keeps.
  while (!operations.empty()) static_cast<comm_op&>(operations.newest()).discard();
  comms.discard();
  offloader.close();
  protocol.clear();
  pool.trim();
  calls.fail_all(failure_);
}

}  // namespace convene::comm
