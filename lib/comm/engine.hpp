#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "async/progress_loop.hpp"
#include "comm/call_registry.hpp"
#include "comm/comm_tree.hpp"
#include "comm/fast_slot.hpp"
#include "comm/linger.hpp"
#include "comm/link_set.hpp"
#include "comm/offloader.hpp"
#include "core/pool.hpp"
#include "cpu/algorithm.hpp"
#include "link/local.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

struct world_origin;

struct engine_settings {
  int rank = 0;
  int size = 1;
  algorithm_kind algorithm = algorithm_kind::automatic;
  bool quorum = true;
  std::chrono::nanoseconds timeout{};
  std::chrono::nanoseconds liveness{};
  std::chrono::nanoseconds spin{};
  std::chrono::nanoseconds setup_timeout{};  ///< For each step of a `backend_setup`.
  std::uint64_t id = 0;                      ///< The world's id.
  std::uint64_t epoch = 0;                   ///< The world's epoch.
  std::optional<int> cuda_device;
  std::vector<int> peers_without_gpu;           ///< Empty unless this rank has one.
  std::shared_ptr<observe::reporter> reporter;  ///< Null unless something observes operations.
  core::logger log;  ///< It may call the user's sink, so use it outside the lock.
  std::shared_ptr<const world_origin> origin;
};

/// The progress engine of one rank of a world, shared by every communicator that comes from that
/// world. It owns the parts that operations use. Each poll reads the links, calls `advance` on the
/// runnable `comm_op`s, and writes the links. The links close when this rank has left every
/// communicator. To add an operation, see `comm_op` and `composed_op`; the engine needs no change.
///
/// Before each entry, a call that waits on the fast path is moved to the slow path. After the
/// entry, the frames that it has queued are written. An exception under the lock, usually
/// `bad_alloc`, *fails* the engine: its links close, and every operation, present or future, fails.
class engine final : public async::progress_loop {
 public:
  /// Returns an engine that is linked to `local_peers`, the ranks of `hub`, which include its own.
  /// Call `add_links` for the other ranks before opening the world. `data_backend` may be null.
  /// Throws `exception` if the backend cannot open the world.
  static std::shared_ptr<engine> create(const asio::any_io_executor& executor,
                                        const engine_settings& given,
                                        std::shared_ptr<backend> data_backend,
                                        std::shared_ptr<link::local_hub> hub,
                                        std::span<const int> local_peers);

  engine(const asio::any_io_executor& executor, const engine_settings& given);
  ~engine() override { sleeper.unwatch_all(); }

  void add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers);

  std::shared_ptr<engine> share() { return std::static_pointer_cast<engine>(shared_from_this()); }

  // Any thread may call these.

  /// Takes ownership of `call`, and runs `begin(op_start&&)` as an entry, unless the engine has
  /// failed or stopped. The caller must hold a handle to `comm`. Releasing that handle is submitted
  /// after this work, so `comm` is still alive when `begin` runs.
  template <class Begin>
  void start(comm_state& comm, detail::comm_call& call, asio::cancellation_slot slot, Begin begin) {
    if (stopped() || is_inherited()) return fail_unusable(call);
    const bool is_bare = !settings.reporter && !slot.is_connected();
    submit([this, &comm, &call, cancellation = is_bare ? nullptr : initiate(comm, call, slot),
            begin = std::move(begin)]() mutable {
      calls.add(call);
      if (failure_ || call.result) [[unlikely]]
        return fail_at_start(call);
      run_entry([&] {
        if (comms.is_behind()) [[unlikely]]
          comms.bring_up_to_date(comm);
        if (call.observed != nullptr && !comm.closing) [[unlikely]]
          call.observed->operation.sequence = comm.next_sequence(call.args.kind);
        if (is_in_batch() && suits_batch(call)) cork_until_batch_ends();
        const core::time_point began = call.args.opts.deadline ? start_clock(call) : core::never;
        begin(op_start{*this, comm, call, std::move(cancellation), nullptr, began});
      });
    });
  }

  /// As `enter`, but does nothing, and so allocates nothing, if the engine has failed.
  template <class Work>
  void enter_unless_failed(Work work) {
    if (!has_failed()) enter(std::move(work));
  }

  /// Fails the engine with `limit_exceeded`. Blocks until operations have released their buffers.
  void run_out_of_memory() noexcept {
    submit_and_wait([this] { fail(core::out_of_memory()); });
  }

  /// Ends a call that cannot start: the executor's context is destroyed, or this is a forked child.
  void fail_unusable(detail::completion& call) const;

  bool has_failed() const noexcept { return has_failed_.load(std::memory_order_relaxed); }

  /// Called after an upcall. Runs `resume` as an entry or, if the engine has failed meanwhile,
  /// continues the clean-up that the upcall has delayed.
  template <class Resume>
  void end_upcall(Resume resume) {
    submit([this, resume = std::move(resume)]() mutable {
      --upcalls_;
      failure_ ? fail(failure_) : run_entry(resume);
    });
  }

  // The rest is for use under the lock.

  /// Queues `upcall` with the handlers. If the engine fails, it destroys no operation until
  /// `end_upcall`, since the user's function may be using one.
  void begin_upcall(detail::completion& upcall) noexcept {
    ++upcalls_;
    complete(upcall);
  }

  /// Returns true if the engine has no other work, so that a call may wait on the fast path.
  bool is_clear() const noexcept {
    return comms.operations() == 0 && !is_in_batch() && !protocol.operations.has_runnable() &&
           !protocol.receives.has_remote_reads() && !comms.is_behind();
  }

  /// Writes the frames that are queued, without waiting for the entry to end.
  void flush() { links.write(); }

  /// Skips the write at the end of this entry, so that its frames go with the next entry's.
  void cork() noexcept { corked_ = true; }

  /// As `cork`, but only while `is_in_batch`, and the frames then go at `uncork` at the latest.
  void cork_until_batch_ends() noexcept {
    if (is_in_batch() && !offloader.is_open()) corked_ = awaits_uncork_ = true;
  }

  /// Ends this poll's calls of `advance`, so that the loop can check its time slice's length.
  void stop_advancing() noexcept { stops_advancing_ = true; }

  /// Runs one `tick` and `poll`, for an entry that must block. Returns whether anything progressed.
  bool step(core::time_point now);

  // An operation may use these.
  const engine_settings settings;
  core::pool pool;
  mesh::protocol protocol;
  link_set links;
  cpu::algorithms algorithms;
  comm::offloader offloader;
  comm_tree comms;

  // These serve `comm_op` itself, `close_op` and the code that starts operations.
  call_registry calls;
  fast_slot fast;
  comm::linger linger;

 private:
  bool begin_entry() override {
    if (failure_) return false;
    fast.leave();
    return true;
  }
  void end_entry() override {
    // Even when corked, a send that has gone into a ring has succeeded, so its peer must wake.
    if (std::exchange(corked_, false)) return links.announce();
    awaits_uncork_ = false;
    links.write();
    offloader.abort_broken_groups();
    linger.update(is_idle());
  }

  void uncork() override {
    if (awaits_uncork_ && !failure_) end_entry();
  }

  /// Whether the frames of `call` may wait for those of the batch's other handlers. A large call
  /// would gain little, and a user who starts one with `eager` may go on to compute.
  bool suits_batch(const detail::comm_call& call) const noexcept {
    return suits_backend(call.args.kind) && call.bytes() <= max_corked_bytes &&
           call.eager().state.expired();
  }

  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override;
  core::time_point next_deadline() const override;
  bool prepare_to_sleep(core::time_point now) override;
  void wake() override;
  void stop() override;
  void fail(const error& cause) noexcept override;

  /// Outside the lock: reports the call's start to the observers, and connects `slot`. If memory
  /// runs out, it leaves the error in `call.result`.
  std::shared_ptr<detail::cancel_state> initiate(const comm_state& comm, detail::comm_call& call,
                                                 asio::cancellation_slot& slot) noexcept;

  /// Replaces the deadline of `call` with a timeout, and returns the time from which that counts.
  /// Its operation, and the sub-operations that copy its options, then know only of timeouts.
  [[gnu::cold, gnu::noinline]] static core::time_point start_clock(
      detail::comm_call& call) noexcept;

  bool is_idle() const noexcept { return comms.operations() == 0 && !fast.is_taken(); }
  bool advance_runnable();
  void log_warnings();
  void fail_at_start(detail::comm_call& call) noexcept;
  void discard() noexcept;

  static constexpr std::size_t max_corked_bytes = std::size_t{16} << 10;

  unsigned reads_skipped_ = 0;
  unsigned remote_reads_skipped_ = 0;
  bool stops_advancing_ = false;
  bool corked_ = false;                  // This entry ends without writing.
  bool awaits_uncork_ = false;           // Frames wait for `uncork`.
  std::size_t upcalls_ = 0;              // How many upcalls are queued or running.
  error failure_;                        // Why the engine has failed. No entry runs once it is set.
  std::atomic<bool> has_failed_{false};  // Whether `failure_` is set, for other threads.
};

}  // namespace convene::comm
