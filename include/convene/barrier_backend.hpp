#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <asio/any_io_executor.hpp>

#include <convene/backend.hpp>
#include <convene/duration.hpp>

namespace convene {

/// A backend for tests, which can delay or fail a chosen operation. It runs all thirteen, on host
/// tensors, through `reduce_barrier` and `keyed_barrier`, so all the ranks must be in one process
/// and share the object. A send ends only once its receive has started. Any thread may use it.
class barrier_backend final : public backend {
 public:
  /// Which operations to disturb, of those that reach the backend from now on.
  struct selection {
    std::optional<operation_kind> kind = std::nullopt;  ///< Unset, any.

    /// Whose part, by its rank in the operation's communicator. Unset, it is rank 0's part of a
    /// collective, and the sender's of a transfer unless `kind` is `recv`.
    std::optional<int> rank = std::nullopt;

    std::optional<std::uint64_t> communicator = std::nullopt;  ///< Its `id()`. Unset, any.
    std::size_t skip = 0;                                      ///< So many are spared first,
    std::size_t times = 1;                                     ///< and then so many are chosen.
  };

  /// It works on `executor`, which any number of threads may run.
  explicit barrier_backend(const asio::any_io_executor& executor);

  /// Holds the chosen operations back, on all their ranks. `duration` may be `forever`.
  void delay(const selection& which, saturating_duration duration);

  /// Fails the chosen operations on all their ranks, after any delay and before an output is
  /// written. Whatever the code of `cause`, the communicator stays usable. Empty, it is a
  /// `backend_failure`.
  void fail(const selection& which, const error& cause = {});

  std::string_view name() const override { return "barrier"; }
  bool supports(const arguments& args) const override { return args.in.device().is_host(); }
  bool matches_by_id() const override { return true; }
  void open(const group& joined) override;
  void close(const group& left) noexcept override;
  void start(const operation& op) override;
  void cancel(const operation& op) noexcept override;

 private:
  struct state;

  std::shared_ptr<state> state_;
};

}  // namespace convene
