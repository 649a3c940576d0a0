#include "bootstrap/participant.hpp"

#include "core/failure.hpp"

namespace convene::bootstrap {

participant::participant(core::scope& tasks, store& shared, settings opts, member self,
                         discovery::advertiser advertise, const core::logger& log)
    : tasks_(tasks),
      self_(std::move(self)),
      changed_(tasks.executor()),
      discovery_(tasks, shared, std::move(opts), self_, std::move(advertise), log),
      addresses_(static_cast<std::size_t>(self_.size)) {}

void participant::on_message(const message& event) {
  const auto rank = static_cast<std::size_t>(event.who.rank);
  if (event.type == message_type::joined && rank < addresses_.size() && addresses_[rank].empty()) {
    addresses_[rank] = event.who.address;
    if (!event.who.has_gpu) without_gpu_.push_back(event.who.rank);
    if (++joined_ < self_.size) return;
    discovery_.note_all_found();
  } else if (event.type == message_type::linked && joined_ == self_.size &&
             std::ssize(event.hosts) == self_.size) {
    hosts_ = event.hosts;
  } else {
    failure_ = event.type == message_type::failed ? event.cause : malformed_message(0);
  }
  changed_.notify();
}

asio::awaitable<void> participant::read_events() {
  on_message(coordinator_->first);
  try {
    while (!failure_ && hosts_.empty()) {
      const message event = co_await read_message(coordinator_->connection, self_.version, 0);
      on_message(event);
    }
  } catch (const std::system_error& e) {
    if (!net::is_from_system(e)) throw;
  }
  if (!hosts_.empty()) co_return;
  if (!failure_) {
    const error loss = co_await discovery_.loss_of_rank_0();
    throw exception(loss);
  }
  if (coordinator* own = discovery_.own_coordinator()) co_await own->finish();
  throw exception(failure_);
}

asio::awaitable<std::vector<std::string>> participant::gather() {
  coordinator_connection found = co_await discovery_.find();
  coordinator_ = std::move(found);
  tasks_.spawn(read_events());
  while (joined_ < self_.size) co_await changed_.wait();
  co_return addresses_;
}

asio::awaitable<std::vector<int>> participant::conclude(int host) {
  // The message fits in the socket's buffer. If the coordinator has gone, `read_events` learns why.
  coordinator_->connection.write(
      encode(message{.type = message_type::linked, .hosts = std::vector(1, host)}));
  while (hosts_.empty()) co_await changed_.wait();
  if (coordinator* own = discovery_.own_coordinator()) co_await own->finish();
  co_return hosts_;
}

error participant::why_incomplete(const std::vector<int>& unlinked, bool is_waiting) const {
  std::vector<int> missing;
  for (int rank = 0; rank < self_.size; ++rank) {
    if (rank != self_.rank && addresses_[static_cast<std::size_t>(rank)].empty())
      missing.push_back(rank);
  }
  if (!coordinator_ && !discovery_.coordinates()) {
    if (self_.rank == 0) return error(errc::timed_out, "it cannot use " + discovery_.status());
    const char* verb = is_waiting ? "waiting for rank 0 at " : "rank 0 never came to ";
    return error(errc::timed_out, verb + discovery_.status(), {0});
  }
  if (!missing.empty()) {
    const std::string who = core::name_ranks(missing);
    return error(errc::timed_out,
                 (is_waiting ? "waiting for " + who : who + " never came") + discovery_.hint(),
                 missing);
  }
  if (unlinked.empty()) return error(errc::timed_out, "other ranks have not linked to each other");
  return error(errc::timed_out, "it has no link to " + core::name_ranks(unlinked), unlinked);
}

error participant::timeout_error(std::chrono::nanoseconds after,
                                 const std::vector<int>& unlinked) const {
  if (failure_) return failure_;
  return core::within(
      fmt::format("rank {} timed out after {}", self_.rank, core::name_duration(after)),
      why_incomplete(unlinked, false));
}

void participant::abort(const error& cause) {
  if (coordinator* own = discovery_.own_coordinator()) own->abort(cause);
  if (!coordinator_) return;
  coordinator_->connection.write(encode(message{.type = message_type::failed, .cause = cause}));
}

}  // namespace convene::bootstrap
