#include "core/failure.hpp"
#include "core/sorted_set.hpp"
#include "graph/printing.hpp"
#include "graph/runner.hpp"
#include "transfer/access.hpp"

namespace convene::graphs {
namespace {

std::string describe_layout(const const_tensor_view& t) {
  return fmt::format("{} {} {}", to_string(t.dtype()), to_string(t.shape()),
                     transfer::name_place(t.device().is_cuda()));
}

bool have_one_layout(const const_tensor_view& a, const const_tensor_view& b) noexcept {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.device().is_cuda() == b.device().is_cuda();
}

}  // namespace

execution_table::execution& execution_table::at(std::uint64_t number) {
  while (next_number() <= number) {
    const bool is_cancelled = cancelled_early_.erase(next_number()) > 0;
    execution& x = live_.emplace_back();
    if (!spare_.empty()) {
      x.cells = std::move(spare_.back());
      spare_.pop_back();
    }
    x.cells.reserve(schedule_.places.size());
    for (const schedule::place& p : schedule_.places) x.cells.emplace_back().uses = p.uses;
    x.outstanding = schedule_.actions.size() + schedule_.receives.size() + schedule_.sends.size();
    x.missing = schedule_.distinct_outputs;
    if (is_cancelled) x.cancelled = {core::cancelled_by(runner_.driver())};
  }
  return live_[number - oldest_];
}

bool execution_table::retire() {
  const std::uint64_t before = oldest_;
  for (; !live_.empty() && live_.front().outstanding == 0; ++oldest_) {
    spare_.emplace_back(std::move(live_.front().cells)).clear();
    live_.pop_front();
  }
  return oldest_ != before;
}

void execution_table::admit(call_op& c) {
  const std::uint64_t number = next_number();
  c.execution = number;
  at(number).caller = &c;
  produce(number, 0, std::move(c.user.input), {});
}

void execution_table::deliver(std::uint64_t number, std::size_t place, tensor&& value,
                              const fault& failure) {
  execution& x = at(number);
  cell& c = x.cells[place];
  c.value = std::move(value);
  c.failure = failure;
  c.ready = true;
  for (const std::size_t send : schedule_.places[place].sends) runner_.edges.write(send);
  if (schedule_.places[place].is_output && --x.missing == 0) complete_call(x);
}

void execution_table::produce(std::uint64_t number, std::size_t place, tensor&& value,
                              fault failure) {
  const std::size_t node = schedule_.places[place].number;
  if (runner_.source().nodes[node].is_static && !failure) {
    std::optional<const_tensor_view>& fixed = shapes_[place];
    if (!fixed) fixed.emplace(nullptr, value.dtype(), value.shape(), value.device());
    if (!have_one_layout(*fixed, value)) {
      failure.step = runner_.source().nodes[node].step;
      failure.cause = core::on_rank(
          runner_.rank(),
          core::failure(errc::mismatch, "the static shape of {} is {}, but {} gave {}",
                        name_node(node), describe_layout(*fixed),
                        name_step(runner_.source().step_of(node)), describe_layout(value)));
    }
  }
  deliver(number, place, std::move(value), failure);
}

fault execution_table::take_all(execution& x, const std::vector<std::size_t>& places,
                                std::vector<tensor>& values) {
  fault first = x.cancelled;
  values.reserve(places.size());
  for (const std::size_t place : places) {
    first.merge(x.cells[place].failure);
    values.push_back(x.cells[place].take());
  }
  if (first) runner_.discard(std::exchange(values, {}));
  return first;
}

/// Called on the driver when all the outputs of `x` have arrived.
void execution_table::complete_call(execution& x) {
  std::vector<tensor> outputs;
  const fault failure = take_all(x, schedule_.outputs, outputs);
  if (x.caller == nullptr) return;
  detail::result_of<std::vector<tensor>>(x.caller->user) = std::move(outputs);
  std::exchange(x.caller, nullptr)->decide(failure.cause);
}

void execution_table::cancel(std::uint64_t number, const error& cause) {
  if (number >= next_number()) {
    cancelled_early_.insert(number);
  } else if (number >= oldest_) {
    at(number).cancelled = {cause};
    runner_.actions.cancel_task(number);
  }
}

std::vector<int> execution_table::missing_producers(std::uint64_t number) {
  std::vector<int> ranks;
  for (const std::size_t place : schedule_.outputs) {
    if (!at(number).cells[place].ready)
      ranks.push_back(
          producer_of(runner_.source(), schedule_.places[place].number, runner_.driver()));
  }
  return core::sorted_set(std::move(ranks));
}

void execution_table::clear() {
  std::vector<tensor> unused;
  for (execution& x : std::exchange(live_, {})) {
    for (cell& c : x.cells) unused.push_back(std::move(c.value));
  }
  runner_.discard(std::move(unused));
}

}  // namespace convene::graphs
