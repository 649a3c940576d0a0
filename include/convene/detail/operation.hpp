#pragma once

#include <memory>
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
#include <asio/executor_work_guard.hpp>
#include <asio/recycling_allocator.hpp>

#include <convene/detail/completion.hpp>
#include <convene/detail/request.hpp>

namespace convene::detail {

template <class Token, class... Result>
concept completion_token = asio::completion_token_for<Token, void(error, Result...)>;

/// What the handles of one communicator share.
class membership;

/// A request and the handler that waits for it.
class operation : public completion {
 public:
  request args;

 protected:
  explicit operation(request&& arguments) noexcept : args(std::move(arguments)) {}
  ~operation() = default;
};

/// One whose handler takes these after the error.
template <class... Result>
class operation_yielding : public operation {
 public:
  [[no_unique_address]] std::tuple<Result...> values;

 protected:
  using operation::operation;
  ~operation_yielding() = default;
};

const asio::any_io_executor& executor_of(const membership& group) noexcept;

/// Takes ownership of `op`. Any thread may call it.
void start(membership& group, operation& op, const asio::cancellation_slot& slot);

template <class Handler, class... Result>
class handler_operation final : public operation_yielding<Result...> {
 public:
  using allocator_type = typename std::allocator_traits<asio::associated_allocator_t<
      Handler, asio::recycling_allocator<void>>>::template rebind_alloc<handler_operation>;

  static allocator_type allocator_of(const Handler& handler) {
    return allocator_type(
        asio::get_associated_allocator(handler, asio::recycling_allocator<void>()));
  }

  handler_operation(request&& arguments, Handler&& handler, const asio::any_io_executor& ours)
      : operation_yielding<Result...>(std::move(arguments)), handler_(std::move(handler)) {
    // Compared here, where the type is known: a handler on our executor is simply called.
    const auto& theirs = asio::get_associated_executor(handler_, ours);
    if constexpr (std::is_same_v<executor_type, asio::any_io_executor>) {
      if (theirs == ours) return;
    }
    work_.emplace(theirs);
  }

  void complete() override {
    Handler handler = std::move(handler_);
    error outcome = std::move(this->result);
    [[maybe_unused]] std::tuple<Result...> yielded = std::move(this->values);
    const auto work = std::move(work_);
    free(allocator_of(handler));
    if (work) {
      asio::dispatch(work->get_executor(), asio::append(std::move(handler), std::move(outcome),
                                                        std::get<Result>(std::move(yielded))...));
    } else {
      std::move(handler)(std::move(outcome), std::get<Result>(std::move(yielded))...);
    }
  }

  void destroy() noexcept override {
    const Handler handler = std::move(handler_);  // It may own the memory that is freed next.
    free(allocator_of(handler));
  }

 private:
  using executor_type = asio::associated_executor_t<Handler, asio::any_io_executor>;

  ~handler_operation() = default;

  void free(allocator_type allocator) noexcept {
    this->~handler_operation();
    std::allocator_traits<allocator_type>::deallocate(allocator, this, 1);
  }

  Handler handler_;
  std::optional<asio::executor_work_guard<executor_type>> work_;
};

/// The initiation of every operation of a communicator.
template <class... Result>
class initiate_operation {
 public:
  using executor_type = asio::any_io_executor;

  explicit initiate_operation(std::shared_ptr<membership> group) noexcept
      : group_(std::move(group)) {}

  executor_type get_executor() const noexcept { return executor_of(*group_); }

  template <class Handler>
  void operator()(Handler handler, request args) const& {
    initiate(*group_, std::move(handler), std::move(args));
  }

  /// A token may keep the initiation until the operation ends, which must not count as a handle.
  template <class Handler>
  void operator()(Handler handler, request args) && {
    const std::shared_ptr<membership> group = std::move(group_);
    initiate(*group, std::move(handler), std::move(args));
  }

 private:
  template <class Handler>
  static void initiate(membership& group, Handler handler, request&& args) {
    using op_type = handler_operation<Handler, Result...>;
    const asio::cancellation_slot slot = asio::get_associated_cancellation_slot(handler);
    auto allocator = op_type::allocator_of(handler);
    void* memory = std::allocator_traits<decltype(allocator)>::allocate(allocator, 1);
    start(group, *new (memory) op_type(std::move(args), std::move(handler), executor_of(group)),
          slot);
  }

  std::shared_ptr<membership> group_;
};

}  // namespace convene::detail
