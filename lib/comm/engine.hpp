#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>

#include "comm/job.hpp"
#include "comm/link_set.hpp"
#include "comm/operation_list.hpp"
#include "comm/records.hpp"
#include "comm/shortcut.hpp"
#include "core/poller.hpp"
#include "core/pool.hpp"
#include "cpu/algorithm.hpp"
#include "cpu/short_step.hpp"
#include "link/arena.hpp"
#include "link/local.hpp"
#include "mesh/node.hpp"
#include "observe/monitor.hpp"

namespace convene::comm {

struct engine_settings {
  int rank = 0;
  int size = 1;
  algorithm_kind algorithm = algorithm_kind::automatic;
  bool quorum = true;
  std::chrono::nanoseconds timeout{};
  std::chrono::nanoseconds liveness{};
  std::chrono::nanoseconds spin{};
  std::chrono::nanoseconds setup_timeout{};  ///< For each step of a `gpu_setup`.
  std::uint64_t id = 0;                      ///< The world's.
  std::optional<int> cuda_device;
  std::shared_ptr<observe::monitor> monitor;  ///< Null unless something observes operations.
};

/// One rank of a world, and of every communicator that comes from it: takes operations from their
/// start to their handlers. Its links close when the last of those communicators has left.
class engine final : public core::poller {
 public:
  /// An engine that is linked to the ranks of `hub`, which are `local_peers` and include its own.
  /// Give it the links to the others before `open_world`. `mover` may be null. Throws
  /// `exception` if that cannot open the world.
  static std::shared_ptr<engine> create(const asio::any_io_executor& executor,
                                        const engine_settings& settings,
                                        std::shared_ptr<backend> mover,
                                        std::shared_ptr<link::local_hub> hub,
                                        std::span<const int> local_peers);

  engine(const asio::any_io_executor& executor, const engine_settings& settings);
  ~engine() override;

  link::endpoint& endpoint() noexcept { return node_; }
  void add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers);
  void set_arena(const std::shared_ptr<link::arena>& own) noexcept { arena_ = own; }

  /// For each peer, a number that is the same for those that share memory.
  void set_hosts(std::vector<int> hosts) noexcept { hosts_ = std::move(hosts); }

  /// Null unless it shares memory with a peer.
  std::shared_ptr<link::arena> arena() const noexcept { return arena_.lock(); }

  std::optional<int> cuda_device() const noexcept { return settings_.cuda_device; }

  std::chrono::nanoseconds usual_timeout() const noexcept { return settings_.timeout; }

  /// What moves data to `peer`. Any thread may ask, once the world is open.
  std::string transport_to(int peer) const {
    return backend_name_.value_or(std::string(link_names_[static_cast<std::size_t>(peer)]));
  }

  /// Null unless device tensors go through NCCL.
  backends::device_backend* gpu() const noexcept { return gpu_.get(); }
  bool has_users_backend() const noexcept { return backend_name_.has_value(); }

  /// Call once.
  std::shared_ptr<session> open_world();

  // Any thread may call these, for a session that it has yet to release.

  /// Takes ownership of `op`.
  void start(const std::shared_ptr<session>& s, detail::operation& op,
             asio::cancellation_slot slot);

  /// Takes ownership of `op`, and runs it as an errand whose script is `make(errand&)`; unless
  /// `shortcut` does all that there is to do.
  template <class Make, class Shortcut = no_shortcut>
  void start_errand(session& s, detail::operation& op, asio::cancellation_slot slot, Make make,
                    Shortcut shortcut = {}) {
    if (stopped() || is_inherited()) return turn_away(op);
    submit([this, &s, &op, ticket = initiate(s, op, slot), make = std::move(make),
            shortcut]() mutable {
      if (!take_on(s, op)) return;
      if (ticket && detail::was_abandoned(op)) return cancel_at_start(s, op, std::ref(make));
      if (op.args.opts.timeout && op.args.opts.timeout->count() <= 0) read_what_has_come();
      const attempt outcome = s.closing ? attempt::needs_errand : shortcut(node_);
      if (outcome == attempt::done) {
        conclude(op);
      } else if (outcome == attempt::needs_frames && is_unoccupied() && !op.args.opts.timeout) {
        put_off(s, op, std::move(ticket),
                pool_.make<put_off_errand_of<Make, Shortcut>>(std::move(make), shortcut));
      } else if (job* j = begin_errand(s, op, std::move(ticket))) {
        run_errand(*j, make);
      }
      links_.write();
      if (node_.has_writers()) note_idleness();
    });
  }

  /// Under the lock: writes what the links will take now.
  void write_now() { links_.write(); }

  /// Runs `work(mesh::node&)` under the lock, outside any errand, unless the engine has failed.
  template <class Work>
  void attend(Work work) {
    if (has_failed()) return;
    submit([this, work = std::move(work)]() mutable {
      if (failure_) return;
      settle_short_step();
      work(node_);
      links_.write();
      note_idleness();
    });
  }

  /// Has `finished` called among the handlers, which is sooner than `asio::post` would.
  void post(detail::completion& finished) {
    if (stopped()) return finished.destroy();
    submit([this, &finished] { stopped() ? finished.destroy() : complete(finished); });
  }

  template <class Work>
  void post_work(Work work) {
    post(*new core::posted_work<Work>(std::move(work)));
  }

  /// Under the lock: has `things` destroyed outside it.
  void dispose(std::unique_ptr<disposal> things) noexcept;

  /// Fails every operation with `limit_exceeded`, and closes the links. The operations have let go
  /// of their buffers on return.
  void run_out_of_memory() noexcept {
    submit_and_wait([this] { fail(core::out_of_memory()); });
  }

  /// For a call that cannot start: the context has been destroyed, or this is a forked child.
  void turn_away(detail::completion& call) const;

  std::shared_ptr<session> open_lane(const std::shared_ptr<session>& parent, std::uint64_t id);
  void abort(const std::shared_ptr<session>& s, error cause);

  /// The last handle has gone: leave once the operations have ended.
  void release(const std::shared_ptr<session>& s);

  // engine_inspection.cpp. Any thread may call these.

  counters totals() const noexcept;
  std::vector<operation_record> pending_operations(std::size_t most);
  std::vector<operation_record> recent_operations() const;

  /// For a user's operation that an `operation_source` runs, in place of `start`, and of `post`.
  void start_elsewhere(detail::completion& call, operation_record described) noexcept;
  void end_elsewhere(detail::completion& call);
  void destroy_elsewhere(detail::completion& call);
  void add_source(std::weak_ptr<operation_source> newcomer) { sources_.add(std::move(newcomer)); }

 private:
  friend class errand;

  /// What becomes of a failed errand's steps that a backend has committed to.
  enum class force {
    none,          // They are left to finish.
    interruption,  // They fail, which breaks their group.
    eviction,      // The same, and they are waited for.
  };

  enum class stage {
    open,
    leaving,  // Every session has left; waiting for the links to deliver.
    closed,
  };

  // Each operation passes these three, of which the first is outside the lock.

  /// Gives the ticket, if there is a slot. It leaves a failure in `op.result`, for `take_on`.
  std::shared_ptr<cancel_ticket> initiate(const session& s, detail::operation& op,
                                          asio::cancellation_slot& slot) noexcept try {
    if (settings_.monitor) [[unlikely]]
      if (!op.args.unseen) settings_.monitor->start(op, describe(s, op));
    return slot.is_connected() ? connect_ticket(slot) : nullptr;
  } catch (const std::bad_alloc&) {
    op.result = core::out_of_memory();
    return nullptr;
  }

  /// Returns false if the engine has failed, and so has the operation.
  bool take_on(session& s, detail::operation& op) {
    operations_in_hand_.push(op);
    if (!op.args.unseen) outcomes_.started.add();
    if (failure_ || op.result) [[unlikely]] {
      fail_at_start(op);
      return false;
    }
    settle_short_step();
    if (is_behind()) [[unlikely]]
      bring_up_to_date(s);
    if (op.observed != nullptr && !s.closing) [[unlikely]]
      op.observed->operation.sequence = place_of(s, op.args.kind);
    return true;
  }

  void conclude(detail::operation& op) noexcept {
    operations_in_hand_.erase(op);
    if (!op.args.unseen) outcomes_.count_end(op.result);
    complete(op);
  }

  bool is_behind() const noexcept { return node_.is_behind() || !sweeping_.empty(); }
  bool has_failed() const noexcept { return has_failed_.load(std::memory_order_relaxed); }

  // engine.cpp: the loop, and operations.
  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override;
  core::time_point next_deadline() const override;
  bool prepare_to_sleep() override;
  void wake() override;
  void stop() override;

  void begin(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket,
             std::shared_ptr<const backends::preparation>&& prepared = {});
  job& make_job(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket);
  void launch(job& j, const mesh::signature& sig, core::time_point started);
  void begin_collective(job& j, const mesh::signature& sig);
  void begin_transfer(job& j, const mesh::signature& sig);
  bool poll_short_step();
  void end_without_job(session& s, detail::operation& op);
  void settle_short_step();
  void refuse(job& j, const error& cause);
  void run(job& j);
  bool advance_jobs();
  void advance(job& j);
  void fail_with(job& j, const std::exception_ptr& thrown);
  void check_links(core::time_point now);
  bool read_outside_poll();
  void end(job& j);
  void admit_next(session& s);

  // engine_interruption.cpp: deadlines and cancellation.

  std::shared_ptr<cancel_ticket> connect_ticket(asio::cancellation_slot& slot);
  void drop_deadline(job& j) { move_deadline(j, core::never); }
  void move_deadline(job& j, core::time_point deadline);
  void schedule(job& j, core::time_point now);
  void schedule_all(core::time_point now, std::size_t most = SIZE_MAX);
  void abandon(const cancel_ticket& ticket);
  std::vector<int> late_ranks(job& j);
  void expire(job& j);
  void interrupt(job& j, const error& cause);
  void evict(job& j, const error& cause);

  // engine_failure.cpp: an exception, after which nothing that the engine knows can be trusted.
  void fail(const error& cause) noexcept override;
  void fail_at_start(detail::operation& op) noexcept;
  void recall_from_backend() noexcept;
  void discard_jobs() noexcept;
  static void discard(session& s) noexcept;

  // engine_errands.cpp
  job* begin_errand(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket);
  bool is_unoccupied() const noexcept { return operations_ == 0 && node_is_quiet(); }
  bool node_is_quiet() const noexcept {
    return !node_.has_ready() && !node_.has_loans() && !is_behind();
  }
  void cancel_at_start(session& s, detail::operation& op,
                       const std::function<errand::task(errand&)>& make);
  void put_off(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket,
               put_off_errand& later);
  bool poll_shortcut();
  void begin_put_off();
  void read_what_has_come();
  void send_receipts() {
    if (node_.owes_receipts()) flush_receipts();
  }
  void flush_receipts();
  job& make_errand(job& j, core::time_point started = core::never);
  template <class Make>
  void run_errand(job& j, Make& make) {
    j.task->script_ = make(*j.task);
    j.task->script_.start();
    if (j.task->script_.done()) advance_errand(j);
  }
  job& make_step_job(session& s, step& begun);
  void begin_step(session& s, step& begun, step_terms terms);
  std::shared_ptr<session> open_inner(session& s);
  void advance_errand(job& j);
  void call_off(job& j, const error& cause, force how);
  bool awaits_outcome(job& j, const error& cause, force how);
  void halt(job& j, const error& cause, force how);
  std::vector<int> awaited_by(job& j);
  void end_errand(job& j);
  static void end_step(step& ended, const error& failure);

  // engine_delegation.cpp: operations that a backend carries out.
  std::shared_ptr<const backends::preparation> prepare_for_gpu(
      const session& s, detail::operation& op) const noexcept;
  void delegate(job& j);
  void attach_backend(session& s);
  bool poll_backend();
  bool may_end(job& j);
  void await_gpu(const cancel_ticket& ticket);
  backends::hold hold_of(job& j);
  void hurry(job& j);

  // engine_gpu_setup.cpp: a group's NCCL communicator coming and going.
  void begin_gpu_setup(session& s);
  bool is_set_up_for(job& j);
  void end_setup_step(job& j);
  void abandon_broken_groups();

  // engine_sessions.cpp: communicators coming and going.
  std::shared_ptr<session> make_group(const mesh::lane& l, std::uint64_t id) const;
  void catch_up();
  void enrol(const std::shared_ptr<session>& s, mesh::lane& l);
  void begin_forming(job& j);
  void end_forming(job& j);
  void begin_watch(job& j);
  void end_watch(job& j);
  void break_family(session& s, const error& cause);
  void begin_close(job& j);
  void close_family(session& s);
  void sweep_lanes(session& s);
  void sweep_sessions();
  void inherit(session& s);
  void bring_up_to_date(session& s);
  void advance_closing(session& s);
  void await_delivery(job& j);
  void advance_delivery(core::time_point now);
  bool has_delivered() const noexcept;
  void note_idleness();
  void close_links();

  const engine_settings settings_;
  core::pool pool_;
  mesh::node node_;
  link_set links_;
  cpu::short_step short_step_;
  cpu::algorithms algorithms_;
  std::shared_ptr<backends::device_backend> gpu_;           // The backend, if it is one.
  std::unique_ptr<backends::dispatcher> backend_;           // Until the links close.
  std::unique_ptr<backends::attachment> world_attachment_;  // Until the world is opened.
  std::optional<std::string> backend_name_;
  std::vector<std::string_view> link_names_;  // By peer.
  std::vector<int> hosts_;
  std::weak_ptr<link::arena> arena_;  // The links own it, and so does each of its tensors.

  /// The operation that is in the short step, or is an errand that has been put off. It has no job.
  struct {
    detail::operation* op = nullptr;
    session* owner = nullptr;
    std::shared_ptr<cancel_ticket> ticket;
    core::time_point started;
    put_off_errand* later = nullptr;
  } stepping_;

  mesh::list<session, in_family> groups_;         // The sessions that are not lanes.
  core::sorted<job> jobs_;                        // By when they are due.
  mesh::list<job, in_engine> all_jobs_;           // Oldest first, whatever state they are in.
  operation_list operations_in_hand_;             // Likewise; all but the errands' steps.
  mesh::list<session, mesh::in_sweep> sweeping_;  // Those with lanes that have yet to hear of them.
  // Jobs with the default timeout get their deadline between turns, and most end before that.
  mesh::list<job, in_unscheduled> unscheduled_;
  // Closers whose sessions have left. Those with the same members are delivered in order.
  std::map<const mesh::group*, mesh::list<job, in_session>> delivering_;
  std::size_t operations_ = 0;  // The sum of the sessions'.
  outcome_counts outcomes_;
  source_list sources_;
  unsigned lanes_opened_ = 0;
  unsigned reads_put_off_ = 0;
  unsigned loans_put_off_ = 0;
  bool batch_is_full_ = false;  // An errand has given the loop back.
  bool in_sweep_ = false;
  bool has_local_peers_ = false;
  std::size_t excursions_ = 0;  // How many errands are calling something outside the lock.
  error failure_;               // Once it is set, there are no links and nothing begins.
  std::atomic<bool> has_failed_{false};

  stage stage_ = stage::open;
  std::chrono::milliseconds check_interval_{1};  // It grows while a slow peer delays leaving.
  core::time_point next_check_;
  /// With no job, until when to go on delivering notices; unset once they are out or given up.
  std::optional<core::time_point> linger_until_;
};

}  // namespace convene::comm
