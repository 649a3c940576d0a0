#pragma once

#include <functional>
#include <memory>
#include <string>

#include <convene/backend.hpp>

#include "backend/agreement.hpp"
#include "backend/device_backend.hpp"

namespace convene::backends {

struct completion_queue;

/// The backend's view of a call. A buffer that this rank does not use is empty, and a broadcast's
/// root has its buffer as the input.
backend::arguments arguments_of(const detail::op_args& args, const mesh::signature& sig, int rank);

/// Keeps a group open in a backend, and closes it on destruction.
class group_handle {
 public:
  /// Throws `exception` if the backend's `open` throws.
  group_handle(std::shared_ptr<backend> to, std::uint64_t id, const mesh::group& ranks);
  group_handle(const group_handle&) = delete;
  group_handle& operator=(const group_handle&) = delete;
  ~group_handle() { backend_->close(group); }

  const backend::group group;

 private:
  std::shared_ptr<backend> backend_;
};

/// An operation that is in the agreement, or has been started in the backend.
struct offloaded_op : agreement::entry, core::hook<backend> {
  offloaded_op(mesh::operation& op, const detail::op_args& arguments, core::pool& memory,
               const group_handle& in, std::uint64_t communicator_id)
      : entry(op, arguments, memory), group(in.group), communicator(communicator_id) {}
  ~offloaded_op();

  const backend::group& group;
  const std::uint64_t communicator;
  std::shared_ptr<const preparation> prepared;             ///< Set only for a `device_backend`.
  std::shared_ptr<detail::backend_completion> completion;  ///< Null until it is started.
};

/// Takes one rank's operations through the agreement and the backend. Like the protocol, it reports
/// by making an operation runnable, and is not thread-safe.
class dispatcher {
 public:
  /// `waker` wakes the engine from its sleep, and may be called on any thread.
  dispatcher(std::shared_ptr<backend> data_backend, mesh::protocol& protocol, std::uint64_t world,
             std::function<void()> waker);
  dispatcher(const dispatcher&) = delete;
  dispatcher& operator=(const dispatcher&) = delete;
  ~dispatcher();

  std::unique_ptr<group_handle> attach(std::uint64_t id, const mesh::group& ranks) const {
    return std::make_unique<group_handle>(backend_, id, ranks);
  }

  /// Why the backend cannot carry out the operation, or no error if it can.
  error check(const detail::op_args& args, const mesh::signature& sig, int rank) const;

  void begin(offloaded_op& work) { agreement_.begin(work); }
  void advance(offloaded_op& work) { agreement_.advance(work); }

  /// The steps of the engine's poll. Each returns whether it did anything.
  bool start_agreed();
  bool collect_finished();
  bool poll_device() { return device_ != nullptr && device_->poll(); }

  core::time_point next_poll() const {
    return device_ != nullptr ? device_->next_poll() : core::never;
  }

  /// If `work` has run on this rank's GPU, and only waits to hear the same of the others, this
  /// fails it on this rank alone. NCCL is still in step, so the group goes on.
  void fail_if_done(offloaded_op& work, const error& cause);

  /// Call when `work.mesh_op` has ended; if it has failed, this cancels it in the backend. Returns
  /// false if the backend still holds the buffers, and the operation is then made runnable when
  /// they are released. With `wait`, it blocks until then instead.
  bool cancel_and_release(offloaded_op& work, bool wait);

  /// As `device_backend::try_release_buffers`, but `work` may be unstarted or finished.
  buffer_use try_release_buffers(offloaded_op& work);

  /// Returns false if completions are waiting. If not, any completion until `wake` calls `waker`.
  bool prepare_to_sleep();
  void wake();

 private:
  void start(offloaded_op& work);
  void cancel(offloaded_op& work);
  void conclude(offloaded_op& work, const error& outcome);
  error attribute(const offloaded_op& work, const error& outcome) const;

  const std::shared_ptr<backend> backend_;
  device_backend* const device_;  // `backend_`, if it is a `device_backend`.
  const std::string name_;
  mesh::protocol& protocol_;
  agreement agreement_;
  core::list<offloaded_op, backend> started_;  // Oldest first, until cancelled or destroyed.
  const std::shared_ptr<completion_queue> completions_;
  std::vector<std::shared_ptr<detail::backend_completion>> collected_;
  std::vector<std::shared_ptr<detail::backend_completion>> granted_;
};

}  // namespace convene::backends
