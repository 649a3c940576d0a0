#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>

#include "comm/fast_path.hpp"
#include "comm/link_set.hpp"
#include "comm/op_state.hpp"
#include "comm/operation_list.hpp"
#include "comm/records.hpp"
#include "core/poller.hpp"
#include "core/pool.hpp"
#include "cpu/algorithm.hpp"
#include "cpu/fast_path.hpp"
#include "link/arena.hpp"
#include "link/local.hpp"
#include "mesh/protocol.hpp"
#include "observe/reporter.hpp"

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
  std::uint64_t id = 0;                      ///< The world's id.
  std::optional<int> cuda_device;
  std::shared_ptr<observe::reporter> reporter;  ///< Null unless something observes operations.
};

/// One rank of a world, and of every communicator that comes from it: takes operations from their
/// start to their handlers. Its links close when the last of those communicators has left.
class engine final : public core::poller {
 public:
  /// An engine that is linked to the ranks of `hub`, which are `local_peers` and include its own.
  /// Give it the links to the others before `open_world`. `data_backend` may be null. Throws
  /// `exception` if the backend cannot open the world.
  static std::shared_ptr<engine> create(const asio::any_io_executor& executor,
                                        const engine_settings& settings,
                                        std::shared_ptr<backend> data_backend,
                                        std::shared_ptr<link::local_hub> hub,
                                        std::span<const int> local_peers);

  engine(const asio::any_io_executor& executor, const engine_settings& settings);
  ~engine() override;

  link::endpoint& endpoint() noexcept { return protocol_; }
  void add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers);
  void set_arena(const std::shared_ptr<link::arena>& own) noexcept { arena_ = own; }

  /// For each peer, a number that is the same for those that share memory.
  void set_hosts(std::vector<int> hosts) noexcept { hosts_ = std::move(hosts); }

  /// Null unless it shares memory with a peer.
  std::shared_ptr<link::arena> arena() const noexcept { return arena_.lock(); }

  std::optional<int> cuda_device() const noexcept { return settings_.cuda_device; }

  std::chrono::nanoseconds usual_timeout() const noexcept { return settings_.timeout; }

  /// The name of the backend or link that moves data to `peer`. For any thread, after `open_world`.
  std::string transport_to(int peer) const {
    return backend_name_.value_or(std::string(link_names_[static_cast<std::size_t>(peer)]));
  }

  /// Null unless device tensors go through NCCL.
  backends::device_backend* gpu() const noexcept { return gpu_.get(); }
  bool has_users_backend() const noexcept { return backend_name_.has_value(); }

  /// Call once.
  std::shared_ptr<comm_state> open_world();

  // Any thread may call these, for a communicator that it has yet to release.

  /// Takes ownership of `op`.
  void start(const std::shared_ptr<comm_state>& comm, detail::operation& op,
             asio::cancellation_slot slot);

  /// Takes ownership of `op`, and runs it as a composed operation whose body is
  /// `make(composed_op&)`, unless `fast_path` does all the work.
  template <class Make, class FastPath = no_fast_path>
  void start_composed(comm_state& comm, detail::operation& op, asio::cancellation_slot slot,
                      Make make, FastPath fast_path = {}) {
    if (stopped() || is_inherited()) return fail_unusable(op);
    submit([this, &comm, &op, cancellation = initiate(comm, op, slot), make = std::move(make),
            fast_path]() mutable {
      if (!register_op(comm, op)) return;
      if (cancellation && detail::was_dropped(op)) return cancel_at_start(comm, op, std::ref(make));
      if (op.args.opts.timeout && op.args.opts.timeout->count() <= 0) drain_links();
      const fast_result outcome =
          comm.closing ? fast_result::needs_slow_path : fast_path(protocol_);
      if (outcome == fast_result::done) {
        conclude(op);
      } else if (outcome == fast_result::needs_frames && is_unoccupied() && !op.args.opts.timeout) {
        wait_on_fast_path(comm, op, std::move(cancellation),
                          pool_.make<fast_path_op_of<Make, FastPath>>(std::move(make), fast_path));
      } else if (op_state* state = begin_composed(comm, op, std::move(cancellation))) {
        run_composed(*state, make);
      }
      links_.write();
      if (protocol_.has_writers()) update_idle();
    });
  }

  /// Under the lock: writes what the links will take now.
  void write_now() { links_.write(); }

  /// Runs `work(mesh::protocol&)` under the lock, in no operation, unless the engine has failed.
  template <class Work>
  void with_protocol(Work work) {
    if (has_failed()) return;
    submit([this, work = std::move(work)]() mutable {
      if (failure_) return;
      leave_fast_path();
      work(protocol_);
      links_.write();
      update_idle();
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

  /// Ends a call that cannot start: the executor's context is destroyed, or this is a forked child.
  void fail_unusable(detail::completion& call) const;

  std::shared_ptr<comm_state> open_lane(const std::shared_ptr<comm_state>& parent,
                                        std::uint64_t id);
  void abort(const std::shared_ptr<comm_state>& comm, error cause);

  /// The last handle of `comm` has been dropped: leaves it once its operations have ended.
  void release(const std::shared_ptr<comm_state>& comm);

  // engine_inspection.cpp. Any thread may call these.

  counters totals() const noexcept;
  std::vector<operation_record> pending_operations(std::size_t most);
  std::vector<operation_record> recent_operations() const;

  /// These replace `start` and `post` for a user's operation that an `operation_source` runs.
  void register_source_op(detail::completion& call, operation_record described) noexcept;
  void complete_source_op(detail::completion& call);
  void destroy_source_op(detail::completion& call);
  void add_source(std::weak_ptr<operation_source> source) { sources_.add(std::move(source)); }

 private:
  friend class composed_op;

  /// What cancelling does to operations that a backend has committed to.
  enum class cancel_mode {
    graceful,        // They are left to finish.
    abort,           // They fail, which aborts their group.
    abort_and_wait,  // As `abort`, and the call waits until they have ended.
  };

  enum class stage {
    open,
    leaving,  // Every communicator has left; waiting for the links to deliver.
    closed,
  };

  // Every operation goes through these three. Only `initiate` runs outside the lock.

  /// Returns null if `slot` is not connected. A failure is left in `op.result`, for `register_op`.
  std::shared_ptr<cancel_state> initiate(const comm_state& comm, detail::operation& op,
                                         asio::cancellation_slot& slot) noexcept try {
    if (settings_.reporter) [[unlikely]]
      if (!op.args.internal) settings_.reporter->start(op, describe(comm, op));
    return slot.is_connected() ? connect_slot(slot) : nullptr;
  } catch (const std::bad_alloc&) {
    op.result = core::out_of_memory();
    return nullptr;
  }

  /// Returns false if the engine has failed, and so has the operation.
  bool register_op(comm_state& comm, detail::operation& op) {
    user_ops_.push(op);
    if (!op.args.internal) outcomes_.started.add();
    if (failure_ || op.result) [[unlikely]] {
      fail_at_start(op);
      return false;
    }
    leave_fast_path();
    if (is_behind()) [[unlikely]]
      bring_up_to_date(comm);
    if (op.observed != nullptr && !comm.closing) [[unlikely]]
      op.observed->operation.sequence = sequence_of(comm, op.args.kind);
    return true;
  }

  void conclude(detail::operation& op) noexcept {
    user_ops_.erase(op);
    if (!op.args.internal) outcomes_.count_end(op.result);
    complete(op);
  }

  bool is_behind() const noexcept { return protocol_.is_behind() || !sweeping_.empty(); }
  bool has_failed() const noexcept { return has_failed_.load(std::memory_order_relaxed); }

  // engine.cpp: the loop, and operations.
  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override;
  core::time_point next_deadline() const override;
  bool prepare_to_sleep() override;
  void wake() override;
  void stop() override;

  void begin(comm_state& comm, detail::operation& op, std::shared_ptr<cancel_state>&& cancellation,
             std::shared_ptr<const backends::preparation>&& prepared = {});
  op_state& make_state(comm_state& comm, detail::operation& op,
                       std::shared_ptr<cancel_state>&& cancellation);
  void begin_slow_path(op_state& state, const mesh::signature& sig, core::time_point started);
  void begin_collective(op_state& state, const mesh::signature& sig);
  void begin_point_to_point(op_state& state, const mesh::signature& sig);
  bool poll_cpu_fast_path();
  void end_fast(comm_state& comm, detail::operation& op);
  void leave_fast_path();
  void fail_unstarted(op_state& state, const error& cause);
  void run(op_state& state);
  bool advance_runnable();
  void advance(op_state& state);
  void fail_with(op_state& state, const std::exception_ptr& thrown);
  void check_links(core::time_point now);
  bool read_outside_poll();
  void end(op_state& state);
  void admit_next(comm_state& comm);

  // engine_cancellation.cpp: deadlines and cancellation.

  std::shared_ptr<cancel_state> connect_slot(asio::cancellation_slot& slot);
  void drop_deadline(op_state& state) { move_deadline(state, core::never); }
  void move_deadline(op_state& state, core::time_point deadline);
  void set_deadline(op_state& state, core::time_point now);
  void set_deadlines(core::time_point now, std::size_t most = SIZE_MAX);
  void cancel_dropped(const cancel_state& cancellation);
  std::vector<int> late_ranks(op_state& state);
  void time_out(op_state& state);
  void fail_op(op_state& state, const error& cause);
  void fail_and_wait(op_state& state, const error& cause);

  // engine_failure.cpp: an exception, after which nothing that the engine knows can be trusted.
  void fail(const error& cause) noexcept override;
  void fail_at_start(detail::operation& op) noexcept;
  void cancel_offloaded() noexcept;
  void discard_ops() noexcept;
  static void discard(comm_state& comm) noexcept;

  // engine_composed.cpp: composed operations.
  op_state* begin_composed(comm_state& comm, detail::operation& op,
                           std::shared_ptr<cancel_state>&& cancellation);
  bool is_unoccupied() const noexcept { return operations_ == 0 && protocol_is_quiet(); }
  bool protocol_is_quiet() const noexcept {
    return !protocol_.has_runnable() && !protocol_.has_remote_reads() && !is_behind();
  }
  void cancel_at_start(comm_state& comm, detail::operation& op,
                       const std::function<composed_op::task(composed_op&)>& make);
  void wait_on_fast_path(comm_state& comm, detail::operation& op,
                         std::shared_ptr<cancel_state>&& cancellation, fast_path_op& waiting);
  bool poll_composed_fast_path();
  void begin_slow_composed();
  void drain_links();
  void send_acks() {
    if (protocol_.has_acks_due()) flush_acks();
  }
  void flush_acks();
  op_state& make_composed(op_state& state, core::time_point started = core::never);
  template <class Make>
  void run_composed(op_state& state, Make& make) {
    state.composed->body_ = make(*state.composed);
    state.composed->body_.start();
    if (state.composed->body_.done()) advance_composed(state);
  }
  op_state& make_sub_op_state(comm_state& comm, sub_op& begun);
  void begin_sub_op(comm_state& comm, sub_op& begun, sub_op_options extra);
  std::shared_ptr<comm_state> open_private_lane(comm_state& comm);
  void advance_composed(op_state& state);
  void fail_composed(op_state& state, const error& cause, cancel_mode mode);
  bool awaits_outcome(op_state& state, const error& cause, cancel_mode mode);
  void cancel(op_state& state, const error& cause, cancel_mode mode);
  std::vector<int> awaited_by(op_state& state);
  void end_composed(op_state& state);
  static void end_sub_op(sub_op& ended, const error& failure);

  // engine_offload.cpp: operations that a backend carries out.
  std::shared_ptr<const backends::preparation> prepare_for_gpu(
      const comm_state& comm, detail::operation& op) const noexcept;
  void offload(op_state& state);
  void attach_backend(comm_state& comm);
  bool poll_backend();
  bool may_end(op_state& state);
  void await_gpu(const cancel_state& cancellation);
  backends::buffer_use buffer_use_of(op_state& state);
  void abort_blockers_later(op_state& state);

  // engine_gpu_setup.cpp: initialising and aborting a group's NCCL communicator.
  void begin_gpu_setup(comm_state& comm);
  bool is_set_up_for(op_state& state);
  void end_setup_step(op_state& state);
  void abort_gpu_groups();

  // engine_communicators.cpp: creating, aborting and closing communicators.
  std::shared_ptr<comm_state> make_group(const mesh::context& ctx, std::uint64_t id) const;
  void catch_up();
  void add_comm(const std::shared_ptr<comm_state>& comm, mesh::context& ctx);
  void begin_forming(op_state& state);
  void end_forming(op_state& state);
  void begin_watch(op_state& state);
  void end_watch(op_state& state);
  void abort_tree(comm_state& comm, const error& cause);
  void begin_close(op_state& state);
  void close_tree(comm_state& comm);
  void sweep_lanes(comm_state& comm);
  void sweep_comms();
  void inherit(comm_state& comm);
  void bring_up_to_date(comm_state& comm);
  void advance_closing(comm_state& comm);
  void await_delivery(op_state& state);
  void advance_delivery(core::time_point now);
  bool has_delivered() const noexcept;
  void update_idle();
  void close_links();

  const engine_settings settings_;
  core::pool pool_;
  mesh::protocol protocol_;
  link_set links_;
  cpu::fast_path cpu_fast_path_;
  cpu::algorithms algorithms_;
  std::shared_ptr<backends::device_backend> gpu_;         // The backend, if it is a GPU's.
  std::unique_ptr<backends::dispatcher> backend_;         // Until the links close.
  std::unique_ptr<backends::group_handle> world_handle_;  // Until the world is opened.
  std::optional<std::string> backend_name_;
  std::vector<std::string_view> link_names_;  // By peer.
  std::vector<int> hosts_;
  std::weak_ptr<link::arena> arena_;  // The links own it, and so does each of its tensors.

  /// The operation that waits on the fast path, plain or composed, if any. It has no `op_state`.
  struct {
    detail::operation* op = nullptr;
    comm_state* comm = nullptr;
    std::shared_ptr<cancel_state> cancellation;
    core::time_point started;
    fast_path_op* composed = nullptr;
  } fast_op_;

  mesh::list<comm_state, in_tree> groups_;  // The communicators that are not lanes.
  core::sorted<op_state> deadlines_;        // By when they are due.
  mesh::list<op_state, in_engine> states_;  // Oldest first, whatever state they are in.
  operation_list user_ops_;                 // Oldest first; excludes sub-operations.
  // Communicators whose close or abort has yet to reach all their lanes.
  mesh::list<comm_state, mesh::in_sweep> sweeping_;
  // Operations with the default timeout get a deadline between time slices; most end before that.
  mesh::list<op_state, in_awaiting_deadline> awaiting_deadline_;
  // `close` operations whose communicators have left. Those with the same members end in order.
  std::map<const mesh::group*, mesh::list<op_state, in_comm>> delivering_;
  std::size_t operations_ = 0;  // The sum of every `comm_state::operations`.
  outcome_counts outcomes_;
  source_list sources_;
  unsigned lanes_opened_ = 0;
  unsigned reads_skipped_ = 0;
  unsigned remote_reads_skipped_ = 0;
  bool batch_is_full_ = false;  // A composed operation has yielded to the event loop.
  bool in_sweep_ = false;
  bool has_local_peers_ = false;
  std::size_t upcalls_ = 0;  // How many upcalls are queued or running.
  error failure_;            // Once it is set, there are no links and nothing begins.
  std::atomic<bool> has_failed_{false};

  stage stage_ = stage::open;
  std::chrono::milliseconds check_interval_{1};  // It grows while a slow peer delays leaving.
  core::time_point next_check_;
  /// With no operation left, until when to keep sending control frames; unset once they are written
  /// or the time is up.
  std::optional<core::time_point> linger_until_;
};

}  // namespace convene::comm
