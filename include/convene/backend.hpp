#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include <convene/error.hpp>
#include <convene/options.hpp>
#include <convene/tensor_view.hpp>

namespace convene {

namespace detail {
class backend_completion;
}

/// The operations that a backend carries out.
enum class operation_kind {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  barrier,
  all_gather,
  all_gather_v,
  gather,
  scatter,
  all_to_all,
  all_to_all_v,
  send,
  recv,
};

std::string_view to_string(operation_kind kind) noexcept;

/// Moves the data of a world, and of all that comes from it, when it is set as `config::backend`.
///
/// It is given an operation only when all its participants have started it with arguments that
/// agree, and any two ranks are given those that they share in the same order. Lanes, tags,
/// timeouts and reporting failures to other ranks are the library's business.
///
/// None of its functions may block, or drop a `pending` of that world. They are called from any
/// thread. The calls for one rank never overlap; those for ranks that share the object may.
///
/// A world that `admit` or `join` makes has the backend of the world that it comes from. It is a
/// separate world, whose ranks count as other ranks, so tell their operations apart by `group`.
class backend {
 public:
  /// One rank's view of a world, or of the result of a `split` or a `shrink`.
  struct group {
    std::uint64_t id = 0;  ///< Its `communicator::id()`.
    int rank = 0;
    std::vector<int> members;  ///< As ranks of the world.
  };

  /// One rank's arguments, which have been checked.
  struct arguments {
    operation_kind kind{};

    /// What this rank gives, and where it takes what it gets. Both have one dimension, and the same
    /// dtype and device. One that the rank does not use is empty, so in a `broadcast` the root has
    /// only `in` and the others only `out`. They overlap only if the operation is in place. If the
    /// rank passed nothing but `{}`, they are `uint8` on the host, whatever other ranks have; but
    /// in `all_to_all_v` it is a `mismatch` if theirs are on a GPU.
    const_tensor_view in;
    tensor_view out;

    /// The root, or the other end of a send or receive, which may be this rank. `supports` may see
    /// `any_rank` here, but `start` is given the sender.
    int peer = 0;
    options opts;

    /// In elements, by rank. `all_to_all_v` has both, and `all_gather_v` the second.
    std::span<const std::size_t> send_counts;
    std::span<const std::size_t> recv_counts;
  };

  /// One rank's part in an operation. Copies are the same part. Its buffers and counts are valid
  /// until `finish`.
  class operation : public arguments {
   public:
    /// The same on all participants, and greater than that of any operation that the rank was given
    /// before. Only a send to oneself and its receive share one: they come one after the other.
    std::uint64_t id = 0;

    std::uint64_t group = 0;         ///< The `id` of the group that it belongs to,
    std::uint64_t communicator = 0;  ///< and that of the communicator, which may be a lane of it.
    int rank = 0;
    int size = 0;

    /// Says that the backend has let go of the buffers, and how the operation ended on this rank.
    /// An error fails it on the ranks that have not finished it. Any thread may call it, also
    /// inside `start` or `cancel`; it never calls back, and only the first call counts. Dropping
    /// the last copy without it is a `backend_failure`.
    void finish(const error& outcome = {}) const;

   private:
    friend class detail::backend_completion;

    std::shared_ptr<detail::backend_completion> completion_;
  };

  virtual ~backend() = default;

  /// It appears in errors and as `communicator::transport`. All ranks' must be the same.
  virtual std::string_view name() const = 0;

  /// Asked on each rank before it tells the others of an operation. False gives `unsupported`: a
  /// collective on all its ranks, but a send or a receive only here, while its peer waits on.
  virtual bool supports(const arguments& args) const = 0;

  /// Whether it tells operations apart by `id`, so that one which only some ranks start does no
  /// harm. Then any operation can be cancelled or time out alone, at any moment.
  ///
  /// If it relies on their order instead, a rank commits itself once all have confirmed that they
  /// are ready, which takes a turn of each one's loop. After that, cancelling the operation or
  /// aborting its lane leaves it to finish. A timeout, a dropped `pending`, the loss of a
  /// participant, an error from the backend or the group's `abort` ends it by breaking the group
  /// with all its lanes. Once such a backend has cancelled or failed an operation, it must carry
  /// out no later one of that group.
  virtual bool matches_by_id() const { return false; }

  /// Once for each rank of a group, before that rank's first operation, and after its last has
  /// finished. If `open` throws, `connect` fails, or a split's or shrink's group starts out broken.
  virtual void open(const group& /*joined*/) {}
  virtual void close(const group& /*left*/) noexcept {}

  /// Begins `op`. Throwing is like `finish` with an error.
  virtual void start(const operation& op) = 0;

  /// `op` has failed, here or elsewhere, and the others may never start it. Call `finish` before
  /// returning, or soon and without the help of the communicator's executor: dropping a `pending`
  /// and destroying an `io_context` wait for it. This may cross a `finish` from another thread.
  virtual void cancel(const operation& op) noexcept = 0;
};

}  // namespace convene
