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
  std::optional<int> cuda_device;
  std::shared_ptr<observe::reporter> reporter;  ///< Null unless something observes operations.
};

/// The progress engine of one rank of a world, and of every communicator that comes from it. It
/// owns the parts that operations use, and advances each `comm_op` that the protocol makes
/// runnable. Its links close when the last of those communicators has left.
///
/// An entry finds no operation on the fast path, and what it sends is written when it ends.
class engine final : public async::progress_loop {
 public:
  /// An engine that is linked to the ranks of `hub`, which are `local_peers` and include its own.
  /// Give it the links to the others before opening its world. `data_backend` may be null. Throws
  /// `exception` if the backend cannot open the world.
  static std::shared_ptr<engine> create(const asio::any_io_executor& executor,
                                        const engine_settings& given,
                                        std::shared_ptr<backend> data_backend,
                                        std::shared_ptr<link::local_hub> hub,
                                        std::span<const int> local_peers);

  engine(const asio::any_io_executor& executor, const engine_settings& given);
  ~engine() override { unwatch_all(); }

  void add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers);

  std::shared_ptr<engine> share() { return std::static_pointer_cast<engine>(shared_from_this()); }

  // Any thread may call these.

  /// Takes ownership of `call`, and runs `begin(op_start&&)` for it as an entry. The caller must
  /// have a handle to `comm`, whose release is then submitted after this.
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
        begin(op_start{*this, comm, call, std::move(cancellation)});
      });
    });
  }

  /// As `enter`, but on a failed engine it does not even allocate.
  template <class Work>
  void enter_unless_failed(Work work) {
    if (!has_failed()) enter(std::move(work));
  }

  /// Fails every operation with `limit_exceeded`, and closes the links. The operations have let go
  /// of their buffers on return.
  void run_out_of_memory() noexcept {
    submit_and_wait([this] { fail(core::out_of_memory()); });
  }

  /// Ends a call that cannot start: the executor's context is destroyed, or this is a forked child.
  void fail_unusable(detail::completion& call) const;

  bool has_failed() const noexcept { return has_failed_.load(std::memory_order_relaxed); }

  /// An upcall has run: runs `resume` as an entry, or else finishes the engine's failure.
  template <class Resume>
  void end_upcall(Resume resume) {
    submit([this, resume = std::move(resume)]() mutable {
      --upcalls_;
      failure_ ? fail(failure_) : run_entry(resume);
    });
  }

  // The rest is for use under the lock.

  /// Queues `upcall` among the handlers. If the engine fails, its operations last until
  /// `end_upcall`.
  void begin_upcall(detail::completion& upcall) noexcept {
    ++upcalls_;
    complete(upcall);
  }

  /// Whether nothing is ahead of an operation on the fast path.
  bool is_clear() const noexcept {
    return comms.operations() == 0 && !protocol.operations.has_runnable() &&
           !protocol.receives.has_remote_reads() && !comms.is_behind();
  }

  /// Writes what has been sent so far, without waiting for the entry to end.
  void flush() { links.write(); }

  /// Leaves what this entry sends to be written with the next entry's frames.
  void cork() noexcept { corked_ = true; }

  /// Lets the loop look at the clock before any other runnable operation advances.
  void end_batch() noexcept { batch_is_over_ = true; }

  /// One step of the loop, for an entry that must block. Returns whether anything progressed.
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
    if (std::exchange(corked_, false)) return;
    links.write();
    offloader.abort_broken_groups();
    linger.update(is_idle());
  }

  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override;
  core::time_point next_deadline() const override;
  bool prepare_to_sleep(core::time_point now) override;
  void wake() override;
  void stop() override;
  void fail(const error& cause) noexcept override;

  /// Reports the start and connects the slot, outside the lock. A failure is left in `call.result`.
  std::shared_ptr<detail::cancel_state> initiate(const comm_state& comm, detail::comm_call& call,
                                                 asio::cancellation_slot& slot) noexcept;

  bool is_idle() const noexcept { return comms.operations() == 0 && !fast.is_taken(); }
  bool advance_runnable();
  void fail_at_start(detail::comm_call& call) noexcept;
  void discard() noexcept;

  unsigned reads_skipped_ = 0;
  unsigned remote_reads_skipped_ = 0;
  bool batch_is_over_ = false;
  bool corked_ = false;
  std::size_t upcalls_ = 0;  // How many are queued or running.
  error failure_;            // Once it is set, there are no links and nothing begins.
  std::atomic<bool> has_failed_{false};
};

}  // namespace convene::comm
