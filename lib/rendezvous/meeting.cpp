#include "rendezvous/meeting.hpp"

#include <algorithm>
#include <sstream>

#include "core/failure.hpp"
#include "rendezvous/addresses.hpp"
#include "rendezvous/store_server.hpp"

namespace convene::rendezvous {
namespace {

using namespace std::chrono_literals;

// An address may be stale and its host gone, so dialling gives up long before the meeting does.
constexpr auto dial_patience = 4s;

class backoff {
 public:
  asio::awaitable<void> wait() {
    return core::sleep_for(std::exchange(delay_, std::min(2 * delay_, 100ms)));
  }

 private:
  std::chrono::milliseconds delay_ = 1ms;
};

/// For a `catch` block: a failed connection is worth another try; our own errors are final, as is
/// running out of something.
std::string reason_to_retry(const std::system_error& e) {
  if (e.code().category() == error_category() ||
      core::system_failure({}, e.code()) == errc::limit_exceeded) {
    throw;
  }
  return e.code().message();
}

}  // namespace

meeting::meeting(core::scope& tasks, meeting_place place, member self, advertiser advertise)
    : tasks_(tasks),
      place_(std::move(place)),
      self_(std::move(self)),
      advertise_(std::move(advertise)),
      changed_(tasks.executor()),
      addresses_(static_cast<std::size_t>(self_.size)) {}

/// Returns false if the port is taken: by a launcher's store or another group's, which will do.
bool meeting::host_store(const std::vector<core::tcp::endpoint>& endpoints) {
  std::error_code refusal;
  for (const core::tcp::endpoint& endpoint : endpoints) {
    try {
      tasks_.spawn(serve_store(core::listen(tasks_.executor(), endpoint)));
      return true;
    } catch (const std::system_error& e) {
      refusal = e.code();
      reason_to_retry(e);
      if (refusal == asio::error::address_in_use) return false;
    }
  }
  core::raise(errc::invalid_argument,
              "rank 0 cannot listen at {} port {}: {}; host (MASTER_ADDR) and port (MASTER_PORT) "
              "must be rank 0's own",
              place_.host, place_.port, refusal.message());
}

asio::awaitable<store_client> meeting::reach_store() {
  const auto endpoints = co_await resolve(place_.host, place_.port);
  if (self_.rank == 0 && !place_.external_store && !hosts_store_)
    hosts_store_ = host_store(endpoints);
  for (std::size_t i = 0;; ++i) {
    try {
      store_client store(co_await core::dial(endpoints.at(i), dial_patience));
      co_await store.validate();
      co_return store;
    } catch (const std::system_error&) {
      if (i + 1 == endpoints.size()) throw;
    }
  }
}

asio::awaitable<void> meeting::find_coordinator() {
  for (backoff pause; true; co_await pause.wait()) {
    try {
      co_await try_store();
    } catch (const std::system_error& e) {
      obstacle_ = fmt::format("no store answers there ({})", reason_to_retry(e));
    }
    if (socket_) co_return;
  }
}

asio::awaitable<void> meeting::try_store() {
  store_client store = co_await reach_store();
  const asio::ip::address address =
      place_.network_interface.empty()
          ? store.local_address()
          : interface_address(place_.network_interface, store.local_address().is_v6());
  if (self_.address.empty()) self_.address = advertise_(address);

  const std::string name = key();
  obstacle_ = "what listens there does not answer as a store";
  bool published = co_await store.contains(name);
  obstacle_ = fmt::format("the store there has no live group named \"{}\"", place_.name);
  std::string notice;
  for (backoff pause; published || self_.rank != 0; co_await pause.wait()) {
    notice = co_await store.get(name);
    co_await try_coordinator(notice);
    if (socket_) co_return;
    if (self_.rank == 0) break;
  }

  if (!coordinator_) {
    core::tcp::acceptor listener = core::listen(tasks_.executor(), {address, 0});
    const std::uint64_t number = core::random_number();
    own_notice_ =
        fmt::format("{} {} {}", address.to_string(), listener.local_endpoint().port(), number);
    coordinator_.emplace(tasks_, std::move(listener), self_, number);
  }
  // If another process has just claimed to be rank 0, the next try joins it, and both are told.
  published = co_await store.compare_set(name, notice, own_notice_);
  if (!published) co_return;
  tasks_.spawn(keep_published(std::move(store)));
  co_await try_coordinator(own_notice_);
}

/// The store may be another group's, and vanish when that has formed.
asio::awaitable<void> meeting::keep_published(store_client store) {
  const std::string name = key();
  bool connected = true;
  for (backoff pause; joined_ < self_.size; co_await pause.wait()) {
    try {
      if (!std::exchange(connected, false)) store = co_await reach_store();
      co_await store.set(name, own_notice_);  // Unlike compare_set, it wakes PyTorch's waiters.
      co_await store.watch();
    } catch (const std::system_error& e) {
      reason_to_retry(e);
    }
  }
}

/// Sets `socket_` if the coordinator that `notice` describes answers.
asio::awaitable<void> meeting::try_coordinator(std::string notice) {
  std::string host;
  std::uint16_t port = 0;
  if (!(std::istringstream(notice) >> host >> port >> number_)) co_return;
  core::encoder hello;
  encode(hello.put(message_type::hello).put(number_), self_);
  const std::string greeting = frame(hello);
  try {
    const core::tcp::endpoint endpoint(asio::ip::make_address(host), port);
    core::tcp::socket socket = co_await core::dial(endpoint, dial_patience);
    co_await core::write_all(socket, greeting);
    const std::string answer = co_await read_message(socket);
    socket_.emplace(std::move(socket));
    hear(answer);
  } catch (const std::system_error& e) {
    obstacle_ =
        fmt::format("the store there says that rank 0 is at {} port {}, which does not answer ({})",
                    host, port, reason_to_retry(e));
  }
}

void meeting::hear(const std::string& message) {
  core::decoder in(message);
  const auto type = in.get<message_type>();
  if (type == message_type::joined) {
    member m = decode_member(in);
    if (in.ok() && m.rank >= 0 && m.rank < self_.size && !m.address.empty()) {
      addresses_[static_cast<std::size_t>(m.rank)] = std::move(m.address);
      if (++joined_ == self_.size) changed_.notify();
      return;
    }
  } else if (type == message_type::linked) {
    one_host_ = in.get<std::uint8_t>() != 0;
    changed_.notify();
    return;
  } else if (type == message_type::failed) {
    verdict_ = in.get_error();
  }
  if (!verdict_) verdict_ = error(errc::peer_lost, "rank 0 sent a malformed message", {0});
}

asio::awaitable<void> meeting::listen() {
  try {
    while (!verdict_ && !one_host_) {
      const std::string message = co_await read_message(socket_.value());
      hear(message);
    }
  } catch (const std::system_error&) {
    throw exception(error(errc::peer_lost, "rank 0 was lost", {0}));
  }
  if (!verdict_) co_return;
  if (coordinator_) co_await coordinator_->finish();
  throw exception(verdict_);
}

asio::awaitable<std::vector<std::string>> meeting::gather() {
  co_await find_coordinator();
  tasks_.spawn(listen());
  while (joined_ < self_.size) co_await changed_.wait();
  co_return addresses_;
}

asio::awaitable<bool> meeting::conclude(bool one_host) {
  // It fits in the socket's buffer; and if the coordinator has gone, `listen` finds out why.
  write_now(socket_.value(), frame(core::encoder().put(message_type::linked).put(one_host)));
  while (!one_host_) co_await changed_.wait();
  if (coordinator_) co_await coordinator_->finish();
  co_return one_host_.value();
}

error meeting::lateness(std::chrono::nanoseconds after, const std::vector<int>& unlinked) const {
  if (verdict_) return verdict_;
  const std::string opening =
      fmt::format("rank {} timed out after {}", self_.rank, core::name_duration(after));
  std::vector<int> missing;
  for (int rank = 0; rank < self_.size; ++rank) {
    if (rank != self_.rank && addresses_[static_cast<std::size_t>(rank)].empty())
      missing.push_back(rank);
  }
  if (!socket_ && (self_.rank != 0 || !coordinator_)) {
    const bool other = self_.rank != 0;
    return error(errc::timed_out,
                 fmt::format("{}: {} {} port {}{}{}", opening,
                             other ? "rank 0 never came to" : "it cannot use", place_.host,
                             place_.port, obstacle_.empty() ? "" : ": ", obstacle_),
                 other ? std::vector{0} : std::vector<int>());
  }
  if (!missing.empty()) {
    return error(errc::timed_out,
                 fmt::format("{}: {} never came", opening, core::name_ranks(missing)), missing);
  }
  if (unlinked.empty())
    return error(errc::timed_out, opening + ": other ranks have not linked to each other");
  return error(errc::timed_out,
               fmt::format("{}: it has no link to {}", opening, core::name_ranks(unlinked)),
               unlinked);
}

void meeting::abandon(const error& cause) {
  if (coordinator_) coordinator_->abandon(cause);
  if (socket_) write_now(*socket_, frame(core::encoder().put(message_type::failed).put(cause)));
}

}  // namespace convene::rendezvous
