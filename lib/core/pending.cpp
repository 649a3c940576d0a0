#include <algorithm>
#include <atomic>

#include <asio/post.hpp>
#include <asio/system_executor.hpp>

#include <convene/detail/completion.hpp>
#include <convene/detail/pending_state.hpp>

#include "core/drop_scope.hpp"
#include "core/failure.hpp"

namespace convene::detail {

bool is_dropping() noexcept { return core::drop_scope::is_active(); }

bool pause_for_memory(int tries) noexcept {
  if (tries > 100) return false;
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return true;
}

bool was_dropped(const completion& call) noexcept {
  const eager_link link = call.eager();
  const auto state = link.is_last_step ? nullptr : link.state.lock();
  return state && state->dropped();
}

/// One call of `pending::wait`, `pending::enqueued` or `wait_all`. The operations that it waits for
/// own it, and the last of them to end completes its handler.
class pending_wait : public std::enable_shared_from_this<pending_wait> {
 public:
  pending_wait(std::vector<pending_claim> claims, std::optional<cuda_stream> consumer,
               asio::any_completion_handler<void(error)> handler)
      : claims_(std::move(claims)),
        consumer_(consumer),
        handler_(std::move(handler)),
        executor_(retry_briefly([this] {
          return asio::prefer(asio::get_associated_executor(handler_, executor_of(claims_)),
                              asio::execution::outstanding_work.tracked);
        })),
        remaining_(claims_.size() + 1) {}

  static void start(const std::shared_ptr<pending_wait>& self,
                    const asio::any_io_executor& executor) {
    auto slot = asio::get_associated_cancellation_slot(self->handler_);
    if (slot.is_connected()) {
      retry_briefly([&] {
        slot.assign([weak = std::weak_ptr(self)](asio::cancellation_type type) {
          if (const auto wait = weak.lock()) wait->cancel(type);
        });
      });
    }
    for (const pending_claim& claim : self->claims_) {
      const auto add = [&] { return self->consumer_ ? claim->add_early(self) : claim->add(self); };
      if (!claim || !retry_briefly(add)) self->remaining_.fetch_sub(1);
    }
    if (self->remaining_.fetch_sub(1) != 1) return;
    // All the operations have ended, but the handler must not run inside the initiating call.
    retry_briefly([&] { asio::post(executor, [self] { self->complete(); }); });
  }

  void one_ended() {
    if (remaining_.fetch_sub(1) == 1) complete();
  }

 private:
  void cancel(asio::cancellation_type type) const {
    for (const pending_claim& claim : claims_) {
      if (claim) claim->cancel(type);
    }
  }

  error first_error() const {
    for (const pending_claim& claim : claims_) {
      if (!claim) return error(errc::invalid_argument, "wait: the pending operation is empty");
      if (error outcome = claim->outcome()) return outcome;
      if (consumer_) return claim->order_before(*consumer_);
    }
    return {};
  }

  void complete() {
    const asio::any_completion_executor executor = std::move(executor_);
    outcome_ = retry_briefly([this] { return first_error(); });
    for (int tries = 1;; ++tries) {
      try {
        return executor.execute([self = shared_from_this()] { self->call(); });
      } catch (const std::bad_alloc&) {
        if (!handler_ || !pause_for_memory(tries)) throw;  // The handler itself may have thrown.
      }
    }
  }

  void call() {
    auto handler = std::move(handler_);
    // After `enqueued` the operation may still be running. The handler may drop its `pending` to
    // get the buffers back, which works only if this wait holds no claim.
    if (consumer_) claims_.clear();
    std::move(handler)(std::move(outcome_));
  }

  std::vector<pending_claim> claims_;
  std::optional<cuda_stream> consumer_;
  asio::any_completion_handler<void(error)> handler_;
  asio::any_completion_executor executor_;
  error outcome_;
  std::atomic<std::size_t> remaining_;  ///< Operations yet to end, plus one until `start` is done.
};

bool pending_state::ready() const {
  const std::lock_guard lock(mutex_);
  return ended_;
}

error pending_state::outcome() const {
  const std::lock_guard lock(mutex_);
  return outcome_;
}

void pending_state::cancel(asio::cancellation_type type) {
  const std::lock_guard lock(mutex_);
  if (!ended_) signal_.emit(type);
}

void pending_state::cancel_on_drop() {
  dropped_.store(true);
  const core::drop_scope dropping(true);
  cancel(asio::cancellation_type::terminal);
}

bool pending_state::add(std::shared_ptr<pending_wait> wait) {
  const std::lock_guard lock(mutex_);
  if (!ended_) waits_.push_back(std::move(wait));
  return !ended_;
}

bool pending_state::add_early(std::shared_ptr<pending_wait> wait) {
  const std::lock_guard lock(early_mutex_);
  if (!past_enqueuing_) early_waits_.push_back(std::move(wait));
  return !past_enqueuing_;
}

void pending_state::set_enqueued(std::function<void(cuda_stream)> order) {
  const std::lock_guard lock(early_mutex_);
  past_enqueuing_ = true;
  order_ = std::move(order);
  // Ending a wait here could drop the last claim, whose cancellation would wait for this thread.
  for (auto& wait : std::exchange(early_waits_, {}))
    asio::post(executor_, [moved = std::move(wait)] { moved->one_ended(); });
}

error pending_state::order_before(cuda_stream consumer) const try {
  std::unique_lock lock(early_mutex_);
  const std::function<void(cuda_stream)> order = order_;
  lock.unlock();
  if (order) order(consumer);
  return {};
} catch (const exception& e) {
  return core::within("enqueued", e.error());
}

std::vector<std::shared_ptr<pending_wait>> pending_state::end(error outcome) noexcept {
  const std::lock_guard lock(mutex_);
  const std::lock_guard early_lock(early_mutex_);
  past_enqueuing_ = true;
  core::retry_allocation([this] { waits_.reserve(waits_.size() + early_waits_.size()); });
  std::ranges::move(std::exchange(early_waits_, {}), std::back_inserter(waits_));
  ended_ = true;
  outcome_ = std::move(outcome);
  return std::move(waits_);
}

void pending_state::finish(error outcome) {
  for (const auto& wait : end(std::move(outcome))) wait->one_ended();
}

void pending_state::drop() noexcept {
  error cause;
  core::retry_allocation(
      [&] { cause = error(errc::closed, "wait: the operation's executor was destroyed"); });
  end(std::move(cause));
}

pending_claim make_claim(std::shared_ptr<pending_state> state) {
  pending_state* claimed = state.get();
  return {claimed, [state = std::move(state)](pending_state* p) { p->cancel_on_drop(); }};
}

asio::any_io_executor executor_of(const std::vector<pending_claim>& claims) {
  for (const pending_claim& claim : claims) {
    if (claim) return claim->executor();
  }
  return asio::system_executor();
}

void wait_for(std::vector<pending_claim> claims, const asio::any_io_executor& executor,
              std::optional<cuda_stream> consumer,
              asio::any_completion_handler<void(error)> handler) {
  const auto make = [&] {
    if (!handler) throw std::bad_alloc();  // The constructor has taken it, and then thrown.
    return std::make_shared<pending_wait>(std::move(claims), consumer, std::move(handler));
  };
  pending_wait::start(retry_briefly(make), executor);
}

}  // namespace convene::detail
