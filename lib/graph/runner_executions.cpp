// The runner's executions: admitting and retiring them, and running their steps.
//
// A failure is a value. It takes the place of a tensor and flows on to the outputs, so every rank
// goes through every step of every execution, whatever has gone wrong.

#include <algorithm>

#include <asio/bind_cancellation_slot.hpp>
#include <asio/post.hpp>

#include <convene/allocating.hpp>

#include "core/failure.hpp"
#include "graph/printing.hpp"
#include "graph/runner.hpp"
#include "transfer/access.hpp"

namespace convene::graphs {
namespace {

// The unit is the cost of a skipped task. A time slice is about 200 µs.
constexpr std::size_t cost_per_collective = 64;
constexpr std::size_t cost_per_slice = 1024;

std::string describe_layout(const const_tensor_view& t) {
  return fmt::format("{} {} {}", to_string(t.dtype()), to_string(t.shape()),
                     transfer::name_place(t.device().is_cuda()));
}

bool have_one_layout(const const_tensor_view& a, const const_tensor_view& b) noexcept {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.device().is_cuda() == b.device().is_cuda();
}

std::span<const tensor> as_list(const tensor& one) noexcept { return {&one, 1}; }
std::span<const tensor> as_list(const std::vector<tensor>& all) noexcept { return all; }

}  // namespace

/// Creates the execution, and any before it, if it is not yet live on this rank.
runner::execution& runner::at(std::uint64_t number) {
  while (newest() <= number) {
    const bool is_cancelled = cancelled_early_.erase(newest()) > 0;
    execution& x = live_.emplace_back();
    if (!spare_.empty()) {
      x.cells = std::move(spare_.back());
      spare_.pop_back();
    }
    x.cells.reserve(schedule_.places.size());
    for (const schedule::place& p : schedule_.places) x.cells.emplace_back().uses = p.uses;
    x.outstanding = schedule_.actions.size() + in_edges_.size() + out_edges_.size();
    x.missing = schedule_.distinct_outputs;
    if (is_cancelled) x.cancelled = {core::cancelled_by(driver())};
  }
  return live_[number - oldest_];
}

/// Goes as far as it can without waiting.
void runner::retire_and_admit() {
  for (bool moved = true; moved;) {
    advance_program();
    moved = false;
    for (; !live_.empty() && live_.front().outstanding == 0; ++oldest_, moved = true) {
      spare_.emplace_back(std::move(live_.front().cells)).clear();
      live_.pop_front();
    }
    for (; !waiting_.empty() && live_.size() < graph_.in_flight; moved = true)
      admit(waiting_.front());
    if (moved) read_all();
  }
}

void runner::admit(call_op& c) {
  const std::uint64_t number = newest();
  core::unlink<call_op>(c);
  running_.push_back(c);
  c.execution = number;
  at(number).caller = &c;
  produce(number, 0, std::move(c.user.input), {});
}

void runner::deliver(std::uint64_t number, std::size_t place, tensor value, const fault& failure) {
  execution& x = at(number);
  cell& c = x.cells[place];
  c.value = std::move(value);
  c.failure = failure;
  c.ready = true;
  for (const std::size_t send : schedule_.places[place].sends) write(send);
  if (schedule_.places[place].is_output && --x.missing == 0) complete_call(x);
}

/// Delivers a node that this rank has made.
void runner::produce(std::uint64_t number, std::size_t place, tensor value, fault failure) {
  const std::size_t node = schedule_.places[place].number;
  if (graph_.nodes[node].is_static && !failure) {
    std::optional<const_tensor_view>& fixed = shapes_[place];
    if (!fixed) fixed.emplace(nullptr, value.dtype(), value.shape(), value.device());
    if (!have_one_layout(*fixed, value)) {
      failure.step = graph_.nodes[node].step;
      failure.cause = core::on_rank(
          rank_, core::failure(errc::mismatch, "the static shape of {} is {}, but {} gave {}",
                               name_node(node), describe_layout(*fixed),
                               name_step(graph_.step_of(node)), describe_layout(value)));
    }
  }
  deliver(number, place, std::move(value), failure);
}

tensor runner::take(cell& c) {
  if (--c.uses == 0) return std::move(c.value);
  return c.value;
}

/// After a failure `values` is empty.
fault runner::take_all(execution& x, const std::vector<std::size_t>& places,
                       std::vector<tensor>& values) {
  fault first = x.cancelled;
  values.reserve(places.size());
  for (const std::size_t place : places) {
    first.merge(x.cells[place].failure);
    values.push_back(take(x.cells[place]));
  }
  if (first) discard(std::exchange(values, {}));
  return first;
}

/// Has the tensors destroyed outside the lock, since their owners are users' code.
void runner::discard(std::vector<tensor> values) {
  if (!values.empty()) engine_->post_work([unused = std::move(values)] {});
}

/// All the outputs have come.
void runner::complete_call(execution& x) {
  std::vector<tensor> outputs;
  const fault failure = take_all(x, schedule_.outputs, outputs);
  if (x.caller == nullptr) return;
  detail::result_of<std::vector<tensor>>(x.caller->user) = std::move(outputs);
  std::exchange(x.caller, nullptr)->decide(failure.cause);
}

void runner::cancel(std::uint64_t number, const error& cause) {
  if (number >= newest()) {
    cancelled_early_.insert(number);
  } else if (number >= oldest_) {
    at(number).cancelled = {cause};
    if (task_running_ && current_ == number) task_runner_.cancel();
  }
}

void runner::advance_program() {
  std::size_t cost = 0;
  while (!task_running_ && !yielding_ && is_active() && !schedule_.actions.empty() &&
         current_ < newest()) {
    execution& x = at(current_);
    const schedule::action& a = schedule_.actions[action_];
    const auto is_ready = [&x](std::size_t place) { return x.cells[place].ready; };
    for (; inputs_seen_ < a.inputs.size(); ++inputs_seen_) {
      if (!is_ready(a.inputs[inputs_seen_])) return;
    }
    if (cost >= cost_per_slice) return yield();
    const bool is_collective = graph_.steps[a.step]->is_collective();
    is_collective ? begin_collective(x, a) : begin_task(x, a);
    cost += is_collective ? cost_per_collective : 1;
  }
}

void runner::yield() {
  yielding_ = true;
  asio::post(executor(),
             [self = share()] { self->enter([r = self.get()] { r->yielding_ = false; }); });
}

void runner::next_action() noexcept {
  inputs_seen_ = 0;
  if (++action_ < schedule_.actions.size()) return;
  action_ = 0;
  ++current_;
}

void runner::begin_task(execution& x, const schedule::action& a) {
  if (const fault failure = take_all(x, a.inputs, task_runner_.arguments))
    return end_task({}, failure);
  task_runner_.start(share(), *graph_.steps[a.step]);
  task_running_ = true;
}

void runner::task_ended(tensor value, error failure, bool fatal) {
  submit_and_wait([&] {
    task_running_ = false;
    if (failure_) return fail(failure_);
    run_entry([&] {
      if (fatal) end(failure, true);
      if (!end_cause_)
        end_task(std::move(value), {std::move(failure), schedule_.actions[action_].step});
    });
  });
}

void runner::end_task(tensor value, const fault& failure) {
  produce(current_, schedule_.actions[action_].results.front(), std::move(value), failure);
  --at(current_).outstanding;
  next_action();
}

/// The program goes on meanwhile. Each run has a lane of its own, so that a mismatch breaks nothing
/// else, and a rank without its inputs frees the others just by dropping it.
void runner::begin_collective(execution& x, const schedule::action& a) {
  const step& s = *graph_.steps[a.step];
  const std::uint64_t number = current_;
  const communicator lane =
      made_.groups[made_.group_of[a.step]].lane(number * graph_.steps.size() + a.step);
  next_action();
  std::vector<tensor> inputs;
  if (const fault failure = take_all(x, a.inputs, inputs))
    return end_collective(number, a, failure, {});

  tensor_list views = inputs;
  const const_tensor_view first = inputs.front();
  const auto use = std::make_shared<input_use>();
  const asio::cancellation_slot slot = use->begin(x.caller);
  auto on_done = [this, number, &a, use, kept = std::move(inputs)](const error& e,
                                                                   const auto& made) {
    use->end();
    if (end_cause_) return;
    const error cause = e ? core::within(name_step(*graph_.steps[a.step]), core::cause_of(e)) : e;
    end_collective(number, a, {cause, a.step}, as_list(made));
  };
  auto handler = asio::bind_cancellation_slot(slot, then(std::move(on_done)));
  const options opts{
      .op = s.op, .timeout = forever, .reproducible = s.reproducible, .stream = made_.stream};
  if (s.what == step::kind::all_reduce) {
    all_reduce_list(lane, std::move(views), opts, std::move(handler));
  } else if (s.what == step::kind::all_gather) {
    all_gather_tensor(lane, first, opts, std::move(handler));
  } else {
    reduce_scatter_tensor(lane, first, opts, std::move(handler));
  }
}

void runner::end_collective(std::uint64_t number, const schedule::action& a, const fault& failure,
                            std::span<const tensor> results) {
  for (std::size_t i = 0; i < a.results.size(); ++i)
    produce(number, a.results[i], failure ? tensor() : results[i], failure);
  --at(number).outstanding;
}

}  // namespace convene::graphs
