#include "rendezvous/meeting.hpp"

#include "core/failure.hpp"

namespace convene::rendezvous {

meeting::meeting(core::scope& tasks, meeting_place place, member self, finder::advertiser advertise,
                 const core::logger& log)
    : tasks_(tasks),
      self_(std::move(self)),
      changed_(tasks.executor()),
      finder_(tasks, std::move(place), self_, std::move(advertise), log),
      addresses_(static_cast<std::size_t>(self_.size)) {}

void meeting::hear(const message& news) {
  const auto rank = static_cast<std::size_t>(news.who.rank);
  if (news.type == message_type::joined && rank < addresses_.size() && addresses_[rank].empty()) {
    addresses_[rank] = news.who.address;
    if (++joined_ < self_.size) return;
    finder_.note_all_found();
  } else if (news.type == message_type::linked && joined_ == self_.size &&
             std::ssize(news.hosts) == self_.size) {
    hosts_ = news.hosts;
  } else {
    verdict_ = news.type == message_type::failed ? news.cause : malformed_message(0);
  }
  changed_.notify();
}

asio::awaitable<void> meeting::listen() {
  hear(admission_->first);
  try {
    while (!verdict_ && hosts_.empty()) {
      const message news = co_await read_message(admission_->connection, self_.version, 0);
      hear(news);
    }
  } catch (const std::system_error& e) {
    if (!core::is_from_system(e)) throw;
  }
  if (!hosts_.empty()) co_return;
  if (!verdict_) {
    const error loss = co_await finder_.loss_of_rank_0();
    throw exception(loss);
  }
  if (coordinator* own = finder_.own_coordinator()) co_await own->finish();
  throw exception(verdict_);
}

asio::awaitable<std::vector<std::string>> meeting::gather() {
  admission found = co_await finder_.find();
  admission_ = std::move(found);
  tasks_.spawn(listen());
  while (joined_ < self_.size) co_await changed_.wait();
  co_return addresses_;
}

asio::awaitable<std::vector<int>> meeting::conclude(int host) {
  // It fits in the socket's buffer; and if the coordinator has gone, `listen` finds out why.
  admission_->connection.write(
      encode(message{.type = message_type::linked, .hosts = std::vector(1, host)}));
  while (hosts_.empty()) co_await changed_.wait();
  if (coordinator* own = finder_.own_coordinator()) co_await own->finish();
  co_return hosts_;
}

error meeting::obstacle(const std::vector<int>& unlinked, bool goes_on) const {
  std::vector<int> missing;
  for (int rank = 0; rank < self_.size; ++rank) {
    if (rank != self_.rank && addresses_[static_cast<std::size_t>(rank)].empty())
      missing.push_back(rank);
  }
  if (!admission_ && !finder_.coordinates()) {
    if (self_.rank == 0) return error(errc::timed_out, "it cannot use " + finder_.whereabouts());
    const char* verb = goes_on ? "waiting for rank 0 at " : "rank 0 never came to ";
    return error(errc::timed_out, verb + finder_.whereabouts(), {0});
  }
  if (!missing.empty()) {
    const std::string who = core::name_ranks(missing);
    return error(errc::timed_out,
                 (goes_on ? "waiting for " + who : who + " never came") + finder_.doubt(), missing);
  }
  if (unlinked.empty()) return error(errc::timed_out, "other ranks have not linked to each other");
  return error(errc::timed_out, "it has no link to " + core::name_ranks(unlinked), unlinked);
}

error meeting::lateness(std::chrono::nanoseconds after, const std::vector<int>& unlinked) const {
  if (verdict_) return verdict_;
  return core::within(
      fmt::format("rank {} timed out after {}", self_.rank, core::name_duration(after)),
      obstacle(unlinked, false));
}

void meeting::abandon(const error& cause) {
  if (coordinator* own = finder_.own_coordinator()) own->abandon(cause);
  if (!admission_) return;
  admission_->connection.write(encode(message{.type = message_type::failed, .cause = cause}));
}

}  // namespace convene::rendezvous
