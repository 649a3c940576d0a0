#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

#include <convene/detail/sync_calls.hpp>

namespace convene::detail {

template <class Predicate>
using answer_of = std::decay_t<std::invoke_result_t<std::decay_t<Predicate>&>>;

template <class Predicate>
concept wait_predicate =
    std::constructible_from<bool, answer_of<Predicate>> && !completion_token<Predicate>;

/// A `bool` that ends a wait has nothing to tell.
template <class Predicate>
using predicate_signature = std::conditional_t<std::is_same_v<answer_of<Predicate>, bool>,
                                               void(error), void(error, answer_of<Predicate>)>;

using initiate_plain_wait = initiation<shared_condition, wait_call>;

/// Tests a predicate after each plain wait, so on the handler's executor and with the lock.
template <class Predicate>
class predicate_wait {
 public:
  predicate_wait(std::shared_ptr<shared_condition> condition, std::shared_ptr<tenure> held,
                 patience limits, Predicate predicate)
      : condition_(std::move(condition)),
        held_(std::move(held)),
        limits_(std::move(limits)),
        predicate_(std::move(predicate)) {}

  template <class Handler>
  void wait(Handler handler, bool before_first_test) && {
    initiate_plain_wait initiate(condition_);
    patience limits = limits_;
    std::shared_ptr<tenure> held = held_;
    std::move(initiate)(interposed<Handler, predicate_wait>{std::move(handler), std::move(*this)},
                        std::move(limits), std::move(held), before_first_test);
  }

  template <class Handler>
  void operator()(Handler handler, error outcome) && {
    using answer = answer_of<Predicate>;
    answer value{};
    try {
      // Whoever has given up may have destroyed what the predicate refers to.
      if (!outcome && !limits_.was_cancelled() && !was_released(*held_)) value = predicate_();
    } catch (...) {
      outcome = thrown_in("condition: the predicate", std::current_exception());
    }
    if (!outcome && !static_cast<bool>(value)) {
      std::move(*this).wait(std::move(handler), false);
    } else if constexpr (std::is_same_v<answer, bool>) {
      std::move(handler)(std::move(outcome));
    } else {
      std::move(handler)(std::move(outcome), std::move(value));
    }
  }

 private:
  std::shared_ptr<shared_condition> condition_;
  std::shared_ptr<tenure> held_;
  patience limits_;
  Predicate predicate_;
};

class initiate_predicate_wait {
 public:
  using executor_type = asio::any_io_executor;

  explicit initiate_predicate_wait(std::shared_ptr<shared_condition> condition) noexcept
      : condition_(std::move(condition)) {}

  executor_type get_executor() const noexcept { return executor_of(*condition_); }

  template <class Handler, class Predicate>
  void operator()(Handler handler, patience limits, std::shared_ptr<tenure> held,
                  Predicate predicate) const {
    begin(*condition_, limits, asio::get_associated_cancellation_slot(handler));
    predicate_wait(condition_, std::move(held), std::move(limits), std::move(predicate))
        .wait(std::move(handler), true);
  }

 private:
  std::shared_ptr<shared_condition> condition_;
};

}  // namespace convene::detail
