#pragma once

// A graph's task, with its type erased.

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include <asio/awaitable.hpp>

#include <convene/tensor.hpp>

namespace convene::detail {

/// Exactly one of the two members is set.
struct task_function {
  std::function<tensor(std::vector<tensor>&)> plain;
  std::function<asio::awaitable<tensor>(std::vector<tensor>&)> coroutine;
};

template <class Function, class... Args>
concept is_plain_task = std::convertible_to<std::invoke_result_t<Function&, Args...>, tensor>;

template <class Function, class... Args>
concept task_of = is_plain_task<Function, Args...> ||
                  std::same_as<std::invoke_result_t<Function&, Args...>, asio::awaitable<tensor>>;

template <class Input>
using argument_for = tensor&;

// `task_of_each` passes each input as an argument, and `task_of_all` passes the vector. They hold
// the function by a shared pointer, so that it may be move-only. A coroutine is awaited in the
// expression that calls it, so that a temporary made by converting an argument outlives it.

template <class Function, std::size_t... Index>
task_function task_of_each(Function function, std::index_sequence<Index...> /*inputs*/) {
  const auto f = std::make_shared<Function>(std::move(function));
  task_function erased;
  if constexpr (is_plain_task<Function, argument_for<decltype(Index)>...>) {
    erased.plain = [f](std::vector<tensor>& in) -> tensor { return (*f)(in[Index]...); };
  } else {
    erased.coroutine = [f](std::vector<tensor>& in) -> asio::awaitable<tensor> {
      co_return co_await (*f)(in[Index]...);
    };
  }
  return erased;
}

template <class Function>
task_function task_of_all(Function function) {
  const auto f = std::make_shared<Function>(std::move(function));
  task_function erased;
  if constexpr (is_plain_task<Function, std::vector<tensor>&>) {
    erased.plain = [f](std::vector<tensor>& in) -> tensor { return (*f)(in); };
  } else {
    erased.coroutine = [f](std::vector<tensor>& in) -> asio::awaitable<tensor> {
      co_return co_await (*f)(in);
    };
  }
  return erased;
}

}  // namespace convene::detail
