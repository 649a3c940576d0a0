#include <algorithm>

#include <convene/channel.hpp>

#include "comm/membership.hpp"
#include "transfer/channel_end.hpp"

namespace convene {

class detail::channel_handle {
 public:
  channel_handle(std::shared_ptr<membership> of, std::shared_ptr<transfer::channel_end> state)
      : group(std::move(of)), end(std::move(state)) {
    attend([](transfer::channel_end& e, comm::engine& /*host*/, mesh::node& node,
              const comm::session& s) { e.open(node, s); });
  }
  channel_handle(const channel_handle&) = delete;
  channel_handle& operator=(const channel_handle&) = delete;
  ~channel_handle() {
    attend(
        [](transfer::channel_end& e, comm::engine& host, mesh::node& node, const comm::session& s) {
          e.dropped = true;
          e.tidy(host, node, s.ranks->rank());
        });
  }

  void close() const {
    attend([](transfer::channel_end& e, comm::engine& /*host*/, mesh::node& node,
              const comm::session& s) { e.close(node, s.ranks->rank()); });
  }

  const std::shared_ptr<membership> group;
  const std::shared_ptr<transfer::channel_end> end;

 private:
  /// The session's release is submitted later, and keeps it until then.
  template <class Work>
  void attend(Work work) const {
    group->engine->attend([work, e = end, host = group->engine.get(), s = group->session.get()](
                              mesh::node& node) { work(*e, *host, node, *s); });
  }
};

namespace {

/// Sorts `readers`.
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
      detail::group_of(comm),
      std::make_shared<transfer::channel_end>(id, writer, std::move(readers), settings));
}

void channel::close() const {
  if (end_) end_->close();
}

const asio::any_io_executor& detail::executor_of(const channel_handle& target) noexcept {
  return executor_of(*target.group);
}

void detail::run_out_of_memory(channel_handle& target) noexcept {
  run_out_of_memory(*target.group);
}

void detail::start(channel_handle& target, transfer_call& call,
                   const asio::cancellation_slot& slot) {
  comm::engine& host = *target.group->engine;
  const transfer_request& given = call.given;
  const bool writes = given.kind == op_kind::write;
  transfer::clearance ready = writes ? transfer::clear(host, given.value.tensors(), given.opts)
                                     : transfer::clear(host, given.terms, given.opts);
  const bool ordinary = !given.opts.progress && !ready.refusal;
  // The script that goes with it keeps `end`.
  const auto shortcut = [&host, &call, writes, ordinary, end = target.end.get(),
                         group = target.group->session.get()](mesh::node& node) {
    const int rank = group->ranks->rank();
    if (!ordinary || group->lane->broken) return comm::attempt::needs_errand;
    return writes ? transfer::try_write(host, node, rank, *end, call.given.value)
                  : transfer::try_read(node, rank, *end, call.given.terms, result_of<bundle>(call));
  };
  host.start_errand(
      *target.group->session, call, slot,
      [&call, writes, end = target.end, cleared = std::move(ready)](comm::errand& e) mutable {
        if (writes)
          return transfer::write_value(e, std::move(end), call.given.value, std::move(cleared));
        return transfer::read_value(e, std::move(end), call.given.terms, std::move(cleared),
                                    result_of<bundle>(call));
      },
      shortcut);
}

}  // namespace convene
