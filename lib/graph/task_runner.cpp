#include "graph/task_runner.hpp"

#include <mutex>
#include <optional>

#include <asio/bind_cancellation_slot.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/co_spawn.hpp>
#include <asio/dispatch.hpp>
#include <asio/post.hpp>
#include <asio/strand.hpp>

#include "graph/printing.hpp"
#include "tensor/checks.hpp"

namespace convene::graphs {
namespace {

// The engine calls many handlers in a row before it polls its links. So after a task that took
// longer than this, the next is posted to the executor, and not called from the engine's queue.
constexpr auto long_task = std::chrono::microseconds(50);

std::string name_task(const step& task) {
  return fmt::format("{} on rank {}", name_step(task), task.where.rank);
}

}  // namespace

/// Lets a cancellation reach one coroutine, for as long as its executor is known to exist.
struct task_runner::cancel_state {
  std::mutex mutex;
  std::optional<asio::strand<asio::any_io_executor>> strand;
  asio::cancellation_signal signal;  ///< Used only on the strand.
};

/// Held by the handler that runs a task. `finish` reports the task's end. If the executor destroys
/// the handler uncalled, the destructor reports a fatal error instead.
class task_runner::work_guard {
 public:
  explicit work_guard(task_runner& of, std::shared_ptr<cancel_state> stop = nullptr) noexcept
      : runner_(&of), stop_(std::move(stop)) {}
  work_guard(work_guard&& other) noexcept
      : runner_(std::exchange(other.runner_, nullptr)), stop_(std::move(other.stop_)) {}
  work_guard& operator=(work_guard&&) = delete;

  ~work_guard() {
    if (runner_ == nullptr) return;
    const step& task = *runner_->task_;
    try {
      runner_->result = error(errc::aborted,
                              fmt::format("the executor of {} has been destroyed", name_task(task)),
                              {task.where.rank});
    } catch (const std::bad_alloc&) {
      runner_->result = core::out_of_memory();
    }
    runner_->executor_gone_ = true;
    finish();
  }

  void finish() {
    if (stop_) {
      const std::lock_guard lock(stop_->mutex);
      stop_->strand.reset();
    }
    task_runner& ended = *std::exchange(runner_, nullptr);
    ended.arguments.clear();
    const std::shared_ptr<comm::engine> engine = ended.engine_;  // `ended` may go once posted.
    engine->post(ended);
  }

 private:
  task_runner* runner_;
  std::shared_ptr<cancel_state> stop_;
};

void task_runner::start(std::shared_ptr<client> owner, const step& task) {
  task_ = &task;
  cancellation_.reset();
  cancelled_ = false;
  const asio::any_io_executor& own = task.where.executor;
  const asio::any_io_executor& executor = own ? own : engine_->executor();
  const auto stop = task.function.coroutine ? std::make_shared<cancel_state>() : nullptr;
  if (stop) stop->strand.emplace(asio::make_strand(executor));
  owner_ = std::move(owner);  // After this, an exception ends the task through `~work_guard`.
  is_direct_ = task.function.plain && !own && !was_long_;
  if (is_direct_) return engine_->post(*this);
  if (!own) engine_->count_other_work(1);
  if (stop) return spawn(stop);
  asio::post(executor, [this, guard = work_guard(*this)]() mutable {
    call();
    guard.finish();
  });
}

void task_runner::spawn(const std::shared_ptr<cancel_state>& stop) {
  cancellation_ = stop;
  // The strand is converted to `any_io_executor` only on the strand itself. If two threads dropped
  // such copies, ThreadSanitizer would report Asio's reference count as a race.
  const auto strand = *stop->strand;
  auto begin = [this, strand, stop, guard = work_guard(*this, stop)]() mutable {
    if (is_skipped()) return guard.finish();
    auto done = [held = std::move(guard)](const std::exception_ptr& /*none*/) mutable {
      held.finish();
    };
    asio::co_spawn(strand, await_task(),
                   asio::bind_cancellation_slot(stop->signal.slot(), std::move(done)));
  };
  if (task_->where.executor) return asio::post(strand, std::move(begin));
  // Starting from the engine's queue spares the task a wait for the engine's next poll.
  engine_->post_work(
      [strand, work = std::move(begin)]() mutable { asio::dispatch(strand, std::move(work)); });
}

void task_runner::cancel() {
  cancelled_ = true;
  const std::shared_ptr<cancel_state> stop = cancellation_.lock();
  if (!stop) return;
  const std::lock_guard lock(stop->mutex);
  if (!stop->strand) return;
  asio::post(*stop->strand, [stop] { stop->signal.emit(asio::cancellation_type::terminal); });
}

bool task_runner::is_skipped() {
  if (cancelled_) result = error(errc::cancelled);
  return static_cast<bool>(result);
}

void task_runner::call() noexcept {
  if (is_skipped()) return;
  const core::time_point began = core::clock::now();
  try {
    value_ = task_->function.plain(arguments);
  } catch (...) {
    record_exception();
  }
  was_long_ = !task_->where.executor && core::clock::now() - began > long_task;
}

asio::awaitable<void> task_runner::await_task() {
  try {
    asio::awaitable<tensor> work = task_->function.coroutine(arguments);
    value_ = co_await std::move(work);
  } catch (...) {
    record_exception();
  }
}

void task_runner::record_exception() noexcept try {
  const error thrown = core::thrown_by(name_task(*task_));
  result = error(thrown.code(), std::string(thrown.message()), {task_->where.rank});
} catch (const std::bad_alloc&) {
  result = core::out_of_memory();
}

void task_runner::complete() {
  if (is_direct_) {
    call();
    arguments.clear();
  } else if (!task_->where.executor) {
    engine_->count_other_work(-1);
  }
  if (const error e =
          kernels::check_memory(value_.data(), value_.size(), value_.dtype(), "result")) {
    result =
        error(e.code(), fmt::format("{}: {}", name_task(*task_), e.message()), {task_->where.rank});
  }
  next = nullptr;  // This `completion` is queued again for the next task.
  const std::shared_ptr<client> owner = std::move(owner_);
  owner->task_ended(std::move(value_), std::exchange(result, {}), executor_gone_);
}

void task_runner::destroy() noexcept { const std::shared_ptr<client> owner = std::move(owner_); }

}  // namespace convene::graphs
