#include <asio/bind_cancellation_slot.hpp>
#include <asio/post.hpp>

#include <convene/allocating.hpp>

#include "core/failure.hpp"
#include "graph/printing.hpp"
#include "graph/runner.hpp"

namespace convene::graphs {
namespace {

// A skipped task costs 1. `advance` yields at `cost_per_slice`, which is about 200 µs of work.
constexpr std::size_t cost_per_collective = 64;
constexpr std::size_t cost_per_slice = 1024;

std::span<const tensor> as_list(const tensor& one) noexcept { return {&one, 1}; }
std::span<const tensor> as_list(const std::vector<tensor>& all) noexcept { return all; }

}  // namespace

void action_runner::advance() {
  std::size_t cost = 0;
  while (!task_running_ && !yielding_ && runner_.is_active() && !schedule_.actions.empty() &&
         current_ < runner_.executions.next_number()) {
    execution& x = runner_.executions.at(current_);
    const schedule::action& a = schedule_.actions[action_];
    const auto is_ready = [&x](std::size_t place) { return x.cells[place].ready; };
    for (; inputs_seen_ < a.inputs.size(); ++inputs_seen_) {
      if (!is_ready(a.inputs[inputs_seen_])) return;
    }
    if (cost >= cost_per_slice) return yield();
    const bool is_collective = runner_.source().steps[a.step]->is_collective();
    is_collective ? begin_collective(x, a) : begin_task(x, a);
    cost += is_collective ? cost_per_collective : 1;
  }
}

void action_runner::yield() {
  yielding_ = true;
  asio::post(runner_.executor(),
             [this, self = runner_.share()] { self->enter([this] { yielding_ = false; }); });
}

void action_runner::next_action() noexcept {
  inputs_seen_ = 0;
  if (++action_ < schedule_.actions.size()) return;
  action_ = 0;
  ++current_;
}

void action_runner::begin_task(execution& x, const schedule::action& a) {
  if (const fault failure = runner_.executions.take_all(x, a.inputs, task_runner_.arguments))
    return produce_result({}, failure);
  task_runner_.start(runner_.share(), *runner_.source().steps[a.step]);
  task_running_ = true;
}

void action_runner::end_task(tensor&& value, error failure) {
  produce_result(std::move(value), {std::move(failure), schedule_.actions[action_].step});
}

void action_runner::produce_result(tensor&& value, const fault& failure) {
  runner_.executions.produce(current_, schedule_.actions[action_].results.front(), std::move(value),
                             failure);
  --runner_.executions.at(current_).outstanding;
  next_action();
}

/// Each run of a collective has a lane of its own, so that a mismatch breaks nothing else. A rank
/// whose inputs have failed just drops that lane, which fails the collective on the other ranks.
void action_runner::begin_collective(execution& x, const schedule::action& a) {
  const step& s = *runner_.source().steps[a.step];
  const std::uint64_t number = current_;
  const communicator lane = runner_.compiled().groups[runner_.compiled().group_of[a.step]].lane(
      number * runner_.source().steps.size() + a.step);
  next_action();
  std::vector<tensor> inputs;
  if (const fault failure = runner_.executions.take_all(x, a.inputs, inputs))
    return end_collective(number, a, failure, {});

  tensor_list views = inputs;
  const const_tensor_view first = inputs.front();
  const auto use = std::make_shared<input_use>();
  const asio::cancellation_slot slot = use->begin(x.caller);
  auto on_done = [this, number, &a, use, kept = std::move(inputs)](const error& e,
                                                                   const auto& made) {
    use->end();
    if (runner_.has_ended()) return;
    const error cause =
        e ? core::within(name_step(*runner_.source().steps[a.step]), core::cause_of(e)) : e;
    end_collective(number, a, {cause, a.step}, as_list(made));
  };
  auto handler = asio::bind_cancellation_slot(slot, runner_.then(std::move(on_done)));
  const options opts{.op = s.op,
                     .timeout = forever,
                     .reproducible = s.reproducible,
                     .stream = runner_.compiled().stream};
  if (s.what == step::kind::all_reduce) {
    all_reduce_list(lane, std::move(views), opts, std::move(handler));
  } else if (s.what == step::kind::all_gather) {
    all_gather_tensor(lane, first, opts, std::move(handler));
  } else {
    reduce_scatter_tensor(lane, first, opts, std::move(handler));
  }
}

void action_runner::end_collective(std::uint64_t number, const schedule::action& a,
                                   const fault& failure, std::span<const tensor> results) {
  for (std::size_t i = 0; i < a.results.size(); ++i)
    runner_.executions.produce(number, a.results[i], failure ? tensor() : tensor(results[i]),
                               failure);
  --runner_.executions.at(number).outstanding;
}

}  // namespace convene::graphs
