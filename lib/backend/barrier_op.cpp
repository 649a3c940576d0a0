#include "backend/barrier_op.hpp"

#include <cstring>

#include <asio/as_tuple.hpp>
#include <asio/bind_cancellation_slot.hpp>
#include <asio/co_spawn.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>

#include "backend/device_backend.hpp"
#include "core/clock.hpp"
#include "core/failure.hpp"
#include "tensor/kernels.hpp"
#include "tensor/memory.hpp"

namespace convene::backends {
namespace {

const std::byte* byte_at(const tensor& data, std::size_t offset) noexcept {
  return static_cast<const std::byte*>(data.data()) + offset;
}

}  // namespace

barrier_op::barrier_op(backend::operation op, group_barriers barriers,
                       const asio::any_io_executor& executor)
    : op_(std::move(op)),
      barriers_(std::move(barriers)),
      strand_(asio::make_strand(executor)),
      starts_(piece_starts()) {}

void barrier_op::start(const fault& planned, std::function<void()> ended) {
  const auto done = [self = shared_from_this(), ended = std::move(ended)](
                        const std::exception_ptr& thrown, const error& outcome) {
    self->finish(thrown ? core::to_error(thrown) : outcome);
    ended();
  };
  asio::co_spawn(strand_, run(planned), asio::bind_cancellation_slot(signal_.slot(), done));
}

void barrier_op::cancel() {
  finish(error(errc::cancelled));
  asio::post(strand_, [self = shared_from_this()] {
    self->signal_.emit(asio::cancellation_type::terminal);
  });
}

void barrier_op::finish(const error& outcome) {
  const std::lock_guard lock(mutex_);
  finished_ = true;
  op_.finish(outcome);
}

/// Returns `cancelled` once the part has finished. Check it before each wait, since a signal that
/// was emitted earlier would be missed. `cancel` finishes the part before it emits the signal.
error barrier_op::cancellation() {
  const std::lock_guard lock(mutex_);
  return finished_ ? error(errc::cancelled) : error();
}

barrier_op::step barrier_op::pause(std::chrono::nanoseconds duration) {
  asio::steady_timer timer(strand_.get_inner_executor(), core::after(core::clock::now(), duration));
  if (!cancellation()) co_await timer.async_wait(asio::as_tuple);
  co_return cancellation();
}

barrier_op::step barrier_op::run(fault planned) {
  co_await asio::this_coro::throw_if_cancelled(false);
  if (planned.delay.count() > 0) co_await pause(planned.delay);
  if (planned.failure) co_return planned.failure;

  tensor input = kernels::uninitialised(op_.in.dtype(), op_.in.shape());
  const error failure = co_await copy(input.data(), op_.in.data(), input.size_bytes());
  if (failure) co_return failure;
  // With no elements the ranks may differ in dtype, and need only synchronise.
  if (!is_reduction(op_kind_of(op_.kind)) || input.empty())
    co_return co_await exchange(std::move(input));
  co_return co_await reduce(std::move(input));
}

barrier_op::step barrier_op::reduce(tensor input) {
  const auto [failure, result] =
      co_await barriers_.reducing.wait(op_.id, op_.rank, input, op_.opts.op, asio::as_tuple);
  // The barrier also reports `cancelled` when another rank leaves the round. The library is then
  // about to cancel this part with the real cause, so wait for that.
  if (failure == errc::cancelled) co_return co_await pause(forever);
  if (failure) co_return failure;
  const std::size_t size = op_.out.size_bytes();
  const int piece = op_.kind == operation_kind::reduce_scatter ? op_.rank : 0;
  co_return co_await copy(op_.out.data(), byte_at(result, static_cast<std::size_t>(piece) * size),
                          size);
}

/// Runs one round of the barrier for each rank that sends something, in rank order. In a round the
/// sender brings a copy of its whole input, and every rank copies its own piece of that.
barrier_op::step barrier_op::exchange(tensor input) {
  using enum operation_kind;
  const bool paired = op_.kind == send || op_.kind == recv;
  const int party = paired ? static_cast<int>(op_.kind == recv) : op_.rank;
  const bool one_sends = paired || op_.kind == broadcast || op_.kind == scatter ||
                         op_.kind == barrier || is_reduction(op_kind_of(op_.kind));
  const int first = one_sends && !paired ? op_.peer : 0;
  const auto& round_barrier = paired ? barriers_.pair : barriers_.everyone;
  const auto own = std::make_shared<const input_copy>(input_copy{std::move(input), starts_});

  auto* next = static_cast<std::byte*>(op_.out.data());
  for (int sender = first; sender < (one_sends ? first + 1 : op_.size); ++sender) {
    std::optional<std::shared_ptr<const input_copy>> brought;
    if (sender == party) brought = own;
    const auto [failure, got] =
        co_await round_barrier.wait(op_.id, party, std::move(brought), asio::as_tuple);
    if (failure) co_return failure;
    const auto rank = static_cast<std::size_t>(op_.rank);
    const std::size_t start = got->starts.empty() ? 0 : got->starts[rank];
    const std::size_t end = got->starts.empty() ? got->data.size_bytes() : got->starts[rank + 1];
    const std::size_t size = op_.out.empty() ? 0 : end - start;
    const error failed_copy = co_await copy(next, byte_at(got->data, start), size);
    if (failed_copy) co_return failed_copy;
    next += size;
  }
  co_return error();
}

/// Computes `input_copy::starts` for this rank's input.
std::vector<std::size_t> barrier_op::piece_starts() const {
  using enum operation_kind;
  if (op_.kind != scatter && op_.kind != all_to_all && op_.kind != all_to_all_v) return {};
  const auto ranks = static_cast<std::size_t>(op_.size);
  std::vector<std::size_t> starts{0};
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    const std::size_t count =
        op_.kind == all_to_all_v ? op_.send_counts[rank] : op_.in.size() / ranks;
    starts.push_back(starts.back() + count * size_of(op_.in.dtype()));
  }
  return starts;
}

barrier_op::step barrier_op::copy(void* to, const void* from, std::size_t size) {
  for (std::size_t done = 0; done < size; done += kernels::slice_bytes) {
    if (done > 0) co_await asio::post(asio::deferred);
    const std::lock_guard lock(mutex_);
    if (finished_) break;
    std::memcpy(static_cast<std::byte*>(to) + done, static_cast<const std::byte*>(from) + done,
                std::min(kernels::slice_bytes, size - done));
  }
  co_return cancellation();
}

}  // namespace convene::backends
