#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>

#include <convene/detail/sync_calls.hpp>

namespace convene::detail {

template <class Predicate>
using returned_by = std::decay_t<std::invoke_result_t<std::decay_t<Predicate>&>>;

template <class Predicate>
concept wait_predicate = std::constructible_from<bool, returned_by<Predicate>>;

/// Excludes predicates: one from `std::bind` takes any arguments, so it would pass for a handler.
template <class Token>
concept wait_token = !wait_predicate<Token> && completion_token<Token>;

/// The type that a predicate returns. A proxy for a `bool`, as from `vector<bool>`, becomes `bool`.
template <class Predicate, class Returned = returned_by<Predicate>>
using answer_of =
    std::conditional_t<std::is_class_v<Returned> && std::is_convertible_v<Returned, bool>, bool,
                       Returned>;

/// A `bool` result is left out of the signature, since it is always true after a successful wait.
template <class Predicate>
using predicate_signature = std::conditional_t<std::is_same_v<answer_of<Predicate>, bool>,
                                               void(error), void(error, answer_of<Predicate>)>;

using initiate_plain_wait = initiation<condition_state, wait_call>;

/// The loop `while (!predicate()) wait();` as a chain of plain waits. The predicate is tested as
/// each one completes, so it runs on the handler's executor and with the lock held.
template <class Predicate>
class predicate_wait {
 public:
  predicate_wait(std::shared_ptr<condition_state> condition, std::shared_ptr<lock_ownership> held,
                 wait_limits limits, Predicate predicate)
      : condition_(std::move(condition)),
        held_(std::move(held)),
        limits_(std::move(limits)),
        predicate_(std::move(predicate)) {}

  template <class Handler>
  void wait(Handler handler, wait_step step) && {
    step_ = step;
    initiate_plain_wait initiate(condition_);
    wait_limits limits = limits_;
    std::shared_ptr<lock_ownership> held = held_;
    std::move(initiate)(interposed<Handler, predicate_wait>{std::move(handler), std::move(*this)},
                        std::move(limits), std::move(held), step);
  }

  template <class Handler>
  void operator()(Handler handler, error outcome) && {
    using answer = answer_of<Predicate>;
    answer value{};
    try {
      // A caller that has cancelled the wait may have destroyed what the predicate refers to.
      if (!outcome) {
        if (const auto pinned = pin(*held_)) value = predicate_();
      }
    } catch (...) {
      outcome = thrown_in("condition: the predicate", std::current_exception());
    }
    if (!outcome && !static_cast<bool>(value)) {
      const bool has_waited = step_ != wait_step::first_test;
      std::move(*this).wait(std::move(handler),
                            has_waited ? wait_step::next_wait : wait_step::first_wait);
    } else if constexpr (std::is_same_v<answer, bool>) {
      std::move(handler)(std::move(outcome));
    } else {
      std::move(handler)(std::move(outcome), std::move(value));
    }
  }

 private:
  std::shared_ptr<condition_state> condition_;
  std::shared_ptr<lock_ownership> held_;
  wait_limits limits_;
  Predicate predicate_;
  wait_step step_{};
};

class initiate_predicate_wait {
 public:
  using executor_type = asio::any_io_executor;

  explicit initiate_predicate_wait(std::shared_ptr<condition_state> condition) noexcept
      : condition_(std::move(condition)) {}

  executor_type get_executor() const noexcept { return executor_of(*condition_); }

  template <class Handler, class Predicate>
  void operator()(Handler handler, wait_limits limits, std::shared_ptr<lock_ownership> held,
                  Predicate predicate) const {
    begin(*condition_, limits, held, asio::get_associated_cancellation_slot(handler));
    predicate_wait(condition_, std::move(held), std::move(limits), std::move(predicate))
        .wait(std::move(handler), wait_step::first_test);
  }

 private:
  std::shared_ptr<condition_state> condition_;
};

}  // namespace convene::detail
