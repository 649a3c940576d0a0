#include <array>

#include "core/failure.hpp"
#include "graph/plan_handle.hpp"
#include "graph/printing.hpp"

namespace convene {

void plan::abort() const {
  if (handle_) handle_->runner->abort();
}

std::string to_string(const plan& p) {
  const graphs::runner* r = detail::plan_handle::runner_of(p);
  return r != nullptr ? graphs::listing(r->source(), r->driver()) : "";
}

std::string to_graphviz(const plan& p) {
  const graphs::runner* r = detail::plan_handle::runner_of(p);
  return r != nullptr ? graphs::drawing(r->source(), r->driver()) : to_graphviz(graph());
}

std::string_view detail::to_string(plan_verb verb) noexcept {
  static constexpr std::array names{"execute", "serve", "close"};
  return names[static_cast<std::size_t>(verb)];
}

void detail::throw_empty_plan(plan_verb verb) {
  core::raise(errc::invalid_argument, "{}: the plan is empty", to_string(verb));
}

const asio::any_io_executor& detail::executor_of(const plan_handle& target) noexcept {
  return target.runner->executor();
}

void detail::run_out_of_memory(plan_handle& target) noexcept {
  target.runner->engine().run_out_of_memory();
}

void detail::start(plan_handle& target, plan_call& call, const asio::cancellation_slot& slot) {
  target.runner->start(call, slot);
}

}  // namespace convene
