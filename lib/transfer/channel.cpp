#include <algorithm>

#include <convene/channel.hpp>

#include "comm/comm_handle.hpp"
#include "transfer/channel_end.hpp"

namespace convene {

/// What the copies of a `channel` share. Any thread may use it: it changes `end` only in entries.
class detail::channel_handle {
 public:
  channel_handle(std::shared_ptr<comm_handle> of, std::shared_ptr<transfer::channel_end> state)
      : comm(std::move(of)), end(std::move(state)) {
    enter([](transfer::channel_end& e, comm::engine& engine, const comm::comm_state& owner) {
      e.open(engine, owner);
    });
  }
  channel_handle(const channel_handle&) = delete;
  channel_handle& operator=(const channel_handle&) = delete;
  ~channel_handle() {
    enter([](transfer::channel_end& e, comm::engine& engine, const comm::comm_state& owner) {
      e.dropped = true;
      e.close_if_unused(engine, owner.ranks->rank());
    });
  }

  void close() const {
    enter([](transfer::channel_end& e, comm::engine& /*engine*/, const comm::comm_state& owner) {
      e.close(owner.ranks->rank());
    });
  }

  const std::shared_ptr<comm_handle> comm;
  const std::shared_ptr<transfer::channel_end> end;

 private:
  /// Runs `work` as an entry. A raw pointer to the `comm_state` is safe: this object holds a handle
  /// to the communicator, whose release is therefore submitted to the engine after `work`.
  template <class Work>
  void enter(Work work) const {
    comm->engine->enter_unless_failed([work, e = end, engine = comm->engine.get(),
                                       comm = comm->state.get()] { work(*e, *engine, *comm); });
  }
};

namespace {

/// Checks the arguments of a channel, and sorts `readers`.
error check_channel(int size, int writer, std::vector<int>& readers, std::size_t capacity) {
  if (writer < 0 || writer >= size) return transfer::no_such_rank(writer, size, "writer");
  if (readers.empty()) return error(errc::invalid_argument, "there are no readers");
  std::ranges::sort(readers);
  for (const int reader : {readers.front(), readers.back()}) {
    if (reader < 0 || reader >= size) return transfer::no_such_rank(reader, size, "reader");
  }
  if (const auto twice = std::ranges::adjacent_find(readers); twice != readers.end())
    return core::failure(errc::invalid_argument, "rank {} is a reader twice", *twice);
  if (capacity >= 1 && capacity <= channel_options::max_capacity) return {};
  return core::failure(errc::invalid_argument, "the capacity is {}, but must be from 1 to {}",
                       capacity, channel_options::max_capacity);
}

}  // namespace

channel::channel(const communicator& comm, std::uint64_t id, int writer, std::vector<int> readers,
                 const channel_options& settings) {
  if (!comm) core::raise(errc::invalid_argument, "channel: the communicator is empty");
  if (const error fault = check_channel(comm.size(), writer, readers, settings.capacity))
    throw exception(core::within("channel", fault));
  end_ = std::make_shared<detail::channel_handle>(
      detail::handle_of(comm),
      std::make_shared<transfer::channel_end>(id, writer, std::move(readers), settings));
}

void channel::close() const {
  if (end_) end_->close();
}

const asio::any_io_executor& detail::executor_of(const channel_handle& target) noexcept {
  return executor_of(*target.comm);
}

void detail::run_out_of_memory(channel_handle& target) noexcept { run_out_of_memory(*target.comm); }

void detail::start(channel_handle& target, transfer_call& call,
                   const asio::cancellation_slot& slot) {
  comm::engine& engine = *target.comm->engine;
  const transfer_args& given = call.given;
  const bool writes = given.kind == op_kind::write;
  transfer::readiness ready = writes ? transfer::prepare_tensors(engine, given.value, given.opts)
                                     : transfer::prepare_tensors(engine, given.terms, given.opts);
  // Only the coroutine can call a progress hook or report an error.
  const bool ordinary = !given.opts.progress && !ready.failure;
  // The raw pointer `end` is safe: the next lambda owns `end`, and is stored with `fast_path`.
  const auto fast_path = [&engine, &call, writes, ordinary, end = target.end.get(),
                          comm = target.comm->state.get()] {
    const int rank = comm->ranks->rank();
    if (!ordinary || comm->is_broken()) return comm::fast_result::needs_slow_path;
    return writes ? transfer::try_write(engine, rank, *end, call.given.value)
                  : transfer::try_read(rank, *end, call.given.terms, result_of<bundle>(call));
  };
  comm::start_composed(
      engine, *target.comm->state, call, slot,
      [&call, writes, end = target.end,
       prepared = std::move(ready)](comm::composed_op& op) mutable {
        if (writes)
          return transfer::write_value(op, std::move(end), call.given.value, std::move(prepared));
        return transfer::read_value(op, std::move(end), call.given.terms, std::move(prepared),
                                    result_of<bundle>(call));
      },
      fast_path);
}

}  // namespace convene
