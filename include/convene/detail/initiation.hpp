#pragma once

// The bridge from the API's templates to the compiled library. An `initiation` stores a call's
// arguments and handler in a `handler_op`, which the library sees as a non-template `completion`.

#include <memory>
#include <new>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include <asio/any_io_executor.hpp>
#include <asio/append.hpp>
#include <asio/associated_allocator.hpp>
#include <asio/associated_cancellation_slot.hpp>
#include <asio/associated_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/dispatch.hpp>
#include <asio/execution.hpp>
#include <asio/executor_work_guard.hpp>
#include <asio/prefer.hpp>
#include <asio/recycling_allocator.hpp>

#include <convene/detail/associated_eager.hpp>
#include <convene/detail/completion.hpp>

namespace convene::detail {

template <class Token, class... Result>
concept completion_token = asio::completion_token_for<Token, void(error, Result...)>;

/// Adds to `Base`, a kind of `completion`, the values that the handler takes after the error.
template <class Base, class... Result>
class yielding : public Base {
 public:
  [[no_unique_address]] std::tuple<Result...> values;

 protected:
  template <class... Args>
  explicit yielding(Args&&... arguments) : Base(std::forward<Args>(arguments)...) {}
  ~yielding() = default;
};

/// Where the library stores the result of `op`, which must have been initiated with this `Result`.
template <class Result, class Base>
Result& result_of(Base& op) noexcept {
  return std::get<0>(static_cast<yielding<Base, Result>&>(op).values);
}

/// The size of the tensors or elements in a result, for an observer's record; 0 if it has none.
template <class Result>
std::size_t bytes_in(const Result& value) noexcept {
  std::size_t bytes = 0;
  if constexpr (requires { value.size_bytes(); }) {
    bytes = value.size_bytes();
  } else if constexpr (requires { value.begin()->size_bytes(); }) {
    for (const auto& entry : value) bytes += entry.size_bytes();
  } else if constexpr (requires { sizeof(*value.data()) * value.size(); }) {
    bytes = sizeof(*value.data()) * value.size();
  }
  return bytes;
}

/// Counts as outstanding work on an executor. It replaces `executor_work_guard`, which does not
/// compile for a strand of an `any_io_executor`.
template <class Executor>
class tracked_work {
 public:
  explicit tracked_work(const Executor& executor)
      : tracked_(asio::prefer(executor, asio::execution::outstanding_work.tracked)) {}

  const auto& get_executor() const noexcept { return tracked_; }

 private:
  std::decay_t<
      asio::prefer_result_t<const Executor&, asio::execution::outstanding_work_t::tracked_t>>
      tracked_;
};

template <class Executor>
using work_for = std::conditional_t<asio::execution::is_executor_v<Executor>,
                                    tracked_work<Executor>, asio::executor_work_guard<Executor>>;

/// A call's arguments, results and handler, in one allocation from the handler's allocator. As Asio
/// requires, `complete` frees that memory before it calls the handler.
template <class Base, class Handler, class... Result>
class handler_op final : public yielding<Base, Result...> {
 public:
  using executor_type = asio::associated_executor_t<Handler, asio::any_io_executor>;
  using work_type = std::optional<work_for<executor_type>>;
  using allocator_type = typename std::allocator_traits<asio::associated_allocator_t<
      Handler, asio::recycling_allocator<void>>>::template rebind_alloc<handler_op>;

  static allocator_type allocator_of(const Handler& handler) {
    return allocator_type(
        asio::get_associated_allocator(handler, asio::recycling_allocator<void>()));
  }

  /// Work on the handler's executor. Empty if that is `ours`: the handler is then called inline.
  static work_type work_of(const Handler& handler, const asio::any_io_executor& ours) {
    const auto& theirs = asio::get_associated_executor(handler, ours);
    if constexpr (std::is_same_v<executor_type, asio::any_io_executor>) {
      if (theirs == ours) return std::nullopt;
    }
    return work_type(std::in_place, theirs);
  }

  template <class... Args>
  handler_op(Handler&& handler, work_type&& work, Args&&... arguments)
      : yielding<Base, Result...>(std::forward<Args>(arguments)...),
        handler_(std::move(handler)),
        work_(std::move(work)) {}

  void complete() override {
    if (this->observed != nullptr) [[unlikely]]
      report_end(*this, (bytes_in(std::get<Result>(this->values)) + ... + 0));
    Handler handler = std::move(handler_);
    error outcome = std::move(this->result);
    [[maybe_unused]] std::tuple<Result...> yielded = std::move(this->values);
    if (work_) {
      const auto work = std::move(*work_);
      free(allocator_of(handler));
      asio::dispatch(work.get_executor(), asio::append(std::move(handler), std::move(outcome),
                                                       std::get<Result>(std::move(yielded))...));
    } else {
      free(allocator_of(handler));
      std::move(handler)(std::move(outcome), std::get<Result>(std::move(yielded))...);
    }
  }

  void destroy() noexcept override {
    if (this->observed != nullptr) report_destruction(*this);
    const Handler handler = std::move(handler_);  // It may own the memory that is freed next.
    free(allocator_of(handler));
  }

  eager_link eager() const noexcept override { return associated_eager<Handler>::get(handler_); }

 private:
  ~handler_op() = default;

  void free(allocator_type allocator) noexcept {
    this->~handler_op();
    std::allocator_traits<allocator_type>::deallocate(allocator, this, 1);
  }

  Handler handler_;
  work_type work_;
};

/// Called when a call cannot be allocated, before the one retry. A target that has an engine
/// overloads it to fail that engine and all its operations, which frees memory.
template <class Target>
void run_out_of_memory(Target& /*target*/) noexcept {}

/// The Asio initiation of an operation on a `Target`. It makes a `Base` from the arguments, and
/// passes it to `start(target, base, slot)`. Each `Target` overloads `start` and `executor_of`, and
/// may overload `run_out_of_memory`. Argument-dependent lookup finds the overloads.
template <class Target, class Base, class... Result>
class initiation {
 public:
  using executor_type = asio::any_io_executor;

  explicit initiation(std::shared_ptr<Target> target) noexcept : target_(std::move(target)) {}

  executor_type get_executor() const noexcept { return executor_of(*target_); }

  template <class Handler, class... Args>
  void operator()(Handler handler, Args... args) const& {
    initiate(*target_, std::move(handler), std::move(args)...);
  }

  /// Gives up `target_`. A token may keep the initiation until the operation ends, and that
  /// reference must not count as one of the user's handles.
  template <class Handler, class... Args>
  void operator()(Handler handler, Args... args) && {
    const std::shared_ptr<Target> target = std::move(target_);
    initiate(*target, std::move(handler), std::move(args)...);
  }

 private:
  template <class Handler, class... Args>
  static void initiate(Target& target, Handler handler, Args&&... args) {
    using op_type = handler_op<Base, Handler, Result...>;
    const asio::cancellation_slot slot = asio::get_associated_cancellation_slot(handler);
    auto allocator = op_type::allocator_of(handler);
    op_type* op = nullptr;
    // Retry before throwing: within `co_await`, the exception would escape the executor's `run()`.
    // NOLINTBEGIN(bugprone-use-after-move): nothing is moved until the allocations have succeeded
    for (bool retried = false; op == nullptr; retried = true) {
      try {
        auto work = op_type::work_of(handler, executor_of(target));
        void* memory = std::allocator_traits<decltype(allocator)>::allocate(allocator, 1);
        op = new (memory) op_type(std::move(handler), std::move(work), std::forward<Args>(args)...);
      } catch (const std::bad_alloc&) {
        if (retried) throw;
        run_out_of_memory(target);
      }
    }
    // NOLINTEND(bugprone-use-after-move)
    start(target, *op, slot);
  }

  std::shared_ptr<Target> target_;
};

}  // namespace convene::detail
