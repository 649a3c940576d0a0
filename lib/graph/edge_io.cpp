#include <algorithm>

#include <asio/bind_cancellation_slot.hpp>

#include "core/codec.hpp"
#include "core/failure.hpp"
#include "graph/printing.hpp"
#include "graph/runner.hpp"
#include "tensor/recycler.hpp"
#include "transfer/access.hpp"

namespace convene::graphs {
namespace {

/// Sent in place of a tensor, as the metadata of an empty bundle. A write can fail although the
/// reader has got the tensor. So a marker names its execution, and the reader ignores a stale one.
struct error_marker {
  /// Returns nothing if `value` is malformed.
  static std::optional<error_marker> read(const bundle& value) {
    core::decoder in(value.metadata());
    error_marker m;
    m.execution = in.get<std::uint64_t>();
    m.why.step = in.get<std::uint64_t>();
    m.why.cause = in.get_error();
    if (!in.finished() || !value.empty()) return std::nullopt;
    return m;
  }

  bundle pack() const {
    return bundle().set_metadata(
        core::encoder().put(execution).put(why.step).put(why.cause).bytes());
  }

  std::uint64_t execution = 0;
  fault why;
};

// The ids of the channels: one for cancellations, and one for each node, by its number.
constexpr std::uint64_t cancel_channel = 0;
constexpr std::uint64_t channel_of(std::size_t number) noexcept { return number + 1; }

error malformed_bundle(int sender) {
  return error(errc::mismatch, fmt::format("what rank {} has sent is no part of the plan", sender),
               {sender});
}

}  // namespace

intake edge_io::recycling_intake() {
  return transfer::access::allocated_on_host_by(
      [memory = std::make_shared<kernels::recycler>()](const manifest::entry& entry) {
        return memory->take(entry.dtype, entry.shape);
      });
}

bundle out_edge::pack(tensor&& value) {
  if (last.empty() || last.at(0).dtype != value.dtype() || last.at(0).shape != value.shape() ||
      last.on_gpu() != value.device().is_cuda()) {
    last = bundle().add({}, value).manifest();
  }
  std::vector<tensor> tensors;
  tensors.push_back(std::move(value));
  return transfer::access::assemble(last, detail::buffer_list(std::move(tensors)), -1);
}

void edge_io::open(const communicator& traffic) {
  // Readers ack in batches of half the capacity, so the other half must cover those in flight.
  const channel_options settings{.capacity = 2 * runner_.source().in_flight + 2};
  const auto connect = [&](std::uint64_t id, int writer, int reader) {
    return channel(traffic, id, writer, {reader}, settings);
  };
  for (std::size_t i = 0; i < in_edges_.size(); ++i) {
    const auto [place, peer] = schedule_.receives[i];
    in_edges_[i].chan = connect(channel_of(schedule_.places[place].number), peer, runner_.rank());
  }
  for (std::size_t i = 0; i < out_edges_.size(); ++i) {
    const auto [place, peer] = schedule_.sends[i];
    out_edges_[i].chan = connect(channel_of(schedule_.places[place].number), runner_.rank(), peer);
  }
  if (!runner_.is_driver()) {
    cancel_edge_.chan = connect(cancel_channel, runner_.driver(), runner_.rank());
    return;
  }
  std::vector<bool> has_task(static_cast<std::size_t>(traffic.size()));
  for (const auto& s : runner_.source().steps) {
    if (s->what == step::kind::task) has_task[static_cast<std::size_t>(s->where.rank)] = true;
  }
  for (int peer = 0; peer < traffic.size(); ++peer) {
    if (peer == runner_.rank()) continue;
    (has_task[static_cast<std::size_t>(peer)] ? cancel_channels_ : unused_channels_)
        .push_back(connect(cancel_channel, runner_.rank(), peer));
  }
}

void edge_io::read_all() {
  if (!runner_.is_driver()) read_cancellation();  // First, so that cancelled tasks can be skipped.
  for (std::size_t index = 0; index < in_edges_.size(); ++index) read(index);
}

void edge_io::read(std::size_t index) {
  in_edge& in = in_edges_[index];
  const std::uint64_t horizon = runner_.is_driver()
                                    ? runner_.executions.next_number()
                                    : runner_.executions.oldest() + runner_.source().in_flight;
  if (in.busy || !runner_.is_active() || in.next >= horizon) return;
  in.busy = true;
  auto handler = runner_.then(
      [this, index](const error& e, const bundle& value) { on_read(index, e, value); });
  in.chan.read(in.was_large ? recycling_ : intake::allocated(),
               {.stream = runner_.compiled().stream},
               asio::bind_cancellation_slot(in.stop.slot(), std::move(handler)));
}

/// Notes the end of a read, and returns false if the plan has ended. One failed read is tolerated:
/// either the value is still in the channel, or its write has failed too and an error marker
/// follows. A second failure in a row means that the edge is broken, and ends the plan.
bool edge_io::survives(in_edge& in, const error& failure) {
  in.busy = false;
  const bool was_stopped = std::exchange(in.stopped, false) && failure == errc::cancelled;
  const bool counts = failure && !was_stopped;
  if (std::exchange(in.has_failed, counts) && counts)
    runner_.end(core::cause_of(failure), runner_.has_a_part());
  return !runner_.has_ended();
}

void edge_io::on_read(std::size_t index, const error& failure, const bundle& value) {
  in_edge& in = in_edges_[index];
  const auto [place, peer] = schedule_.receives[index];
  if (!survives(in, failure)) return;
  const auto arrive = [&, where = place](const tensor& t, const fault& why) {
    runner_.executions.deliver(in.next, where, tensor(t), why);
    --runner_.executions.at(in.next++).outstanding;
  };
  if (value.size() == 1) {
    in.was_large = value.size_bytes() >= kernels::recycler::worthwhile_bytes;
    arrive(value.tensors().front(), {});
  } else if (!failure) {
    const std::optional<error_marker> m = error_marker::read(value);
    if (!m || m->execution > in.next) return runner_.end(malformed_bundle(peer), true);
    if (m->execution == in.next) arrive({}, m->why);
  }
  runner_.actions.advance();  // The task need not wait for the next read to start.
  read(index);
}

void edge_io::stop_reading() {
  const auto stop = [](in_edge& in) {
    in.stopped = in.busy;
    if (in.busy) in.stop.emit(asio::cancellation_type::terminal);
  };
  std::ranges::for_each(in_edges_, stop);
  stop(cancel_edge_);
}

void edge_io::write(std::size_t index) {
  out_edge& out = out_edges_[index];
  if (out.busy || out.next >= runner_.executions.next_number()) return;
  const std::size_t place = schedule_.sends[index].place;
  execution_table::execution& x = runner_.executions.at(out.next);
  execution_table::cell& c = x.cells[place];
  if (!c.ready) return;

  tensor value;
  if (!out.pending_marker) {
    value = c.take();
    out.pending_marker = x.cancelled ? x.cancelled : c.failure;
  }
  out.busy = true;
  auto handler = runner_.then([this, index](const error& e) { on_written(index, e); });
  if (out.pending_marker) {
    std::vector<tensor> unsent(1);
    unsent[0] = std::move(value);
    runner_.discard(std::move(unsent));
    out.chan.write(error_marker{out.next, out.pending_marker}.pack(), std::move(handler));
  } else {
    out.chan.write(out.pack(std::move(value)), {.stream = runner_.compiled().stream},
                   asio::bind_cancellation_slot(out.input.begin(x.caller), std::move(handler)));
  }
}

void edge_io::on_written(std::size_t index, const error& failure) {
  out_edge& out = out_edges_[index];
  out.busy = false;
  out.input.end();
  if (runner_.has_ended()) return;
  if (!failure) {
    out.pending_marker = {};
    --runner_.executions.at(out.next++).outstanding;
  } else if (!out.pending_marker) {
    const auto [place, peer] = schedule_.sends[index];
    const std::size_t node = schedule_.places[place].number;
    out.pending_marker = {core::within(fmt::format("sending {} to rank {}", name_node(node), peer),
                                       core::cause_of(failure)),
                          runner_.source().nodes[node].step};
  } else if (failure != errc::cancelled) {
    // A marker's write has failed. It is retried only if the reader merely stopped serving.
    return runner_.end(core::cause_of(failure), true);
  }
  write(index);
}

void edge_io::announce_cancellation(std::uint64_t number, const error& cause) {
  const bundle marker = error_marker{number, {cause}}.pack();
  for (const channel& chan : cancel_channels_)
    chan.write(marker, runner_.then([](const error& /*ignored*/) {}));
}

void edge_io::read_cancellation() {
  if (cancel_edge_.busy || !runner_.is_active()) return;
  cancel_edge_.busy = true;
  auto handler =
      runner_.then([this](const error& e, const bundle& value) { on_cancellation(e, value); });
  cancel_edge_.chan.read(
      asio::bind_cancellation_slot(cancel_edge_.stop.slot(), std::move(handler)));
}

void edge_io::on_cancellation(const error& failure, const bundle& value) {
  if (!survives(cancel_edge_, failure)) return;
  if (!failure) {
    const std::optional<error_marker> m = error_marker::read(value);
    if (!m) return runner_.end(malformed_bundle(runner_.driver()), true);
    runner_.executions.cancel(m->execution, m->why.cause);
  }
  read_cancellation();
}

void edge_io::close() {
  for (in_edge& in : in_edges_) in.chan = {};
  for (out_edge& out : out_edges_) out.chan = {};
  // A rank with no part need not abort the plan's lane, so only closing is sure to end this read.
  std::exchange(cancel_edge_.chan, {}).close();
  recycling_ = intake::allocated();
  cancel_channels_.clear();
  unused_channels_.clear();
}

}  // namespace convene::graphs
