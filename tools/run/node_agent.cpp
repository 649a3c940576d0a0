#include "node_agent.hpp"

#include <sys/socket.h>

#include <array>
#include <numeric>

#include <asio/as_tuple.hpp>
#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>

#include <convene/connect.hpp>

#include "bootstrap/environment.hpp"
#include "core/environment.hpp"
#include "core/scope.hpp"
#include "process.hpp"

namespace convene::run {
namespace {

/// Replaces "rank" with "node" in a library message, since this group's members are nodes.
std::string about_nodes(std::string text) {
  for (const std::string_view word : {"rank ", "ranks ", "rank's"}) {
    for (std::size_t at = text.find(word); at != std::string::npos; at = text.find(word, at))
      text.replace(at, 4, "node");
  }
  return text;
}

void send_event(int supervisor, const node_agent::event& item) {
  send(supervisor, &item, sizeof item, MSG_NOSIGNAL);
}

config settings_of(const options& opts, const std::string& secret) {
  config settings;
  settings.rank = opts.node;
  settings.size = opts.nodes;
  settings.host = opts.host;
  settings.port = opts.port;
  settings.name = "convene-run";
  settings.job = core::read_text("CONVENE_JOB").value_or("");
  settings.secret = secret;
  settings.security = bootstrap::read_security();
  settings.network_interface = core::read_text("CONVENE_INTERFACE").value_or("");
  settings.connect_timeout = opts.join_timeout;
  settings.link = link_kind::tcp;
  settings.io = io_kind::epoll;
  return settings;
}

/// The agent process's work. It numbers this node's ranks, then sends the node's outcome to every
/// other agent, and ends when it has received all of theirs.
class node {
 public:
  node(const asio::any_io_executor& executor, const options& opts, int supervisor)
      : options_(opts), supervisor_(executor, dup(supervisor)), tasks_(executor) {}

  asio::awaitable<void> run(config settings) {
    nodes_ = co_await connect(tasks_.executor(), settings);
    co_await divide_ranks();
    tasks_.spawn(pass_on_report());
    for (int peer = 0; peer < options_.nodes; ++peer) {
      if (peer != options_.node) tasks_.spawn(receive_from(peer));
    }
    if (const error cause = co_await tasks_.join()) throw exception(cause);
    co_await nodes_.close(asio::as_tuple);
  }

 private:
  /// An exit status, and the node where it arose. A node that stops because another has failed
  /// passes on that other's outcome.
  using outcome = std::array<int, 2>;

  asio::awaitable<void> divide_ranks() {
    const std::vector own(1, options_.ranks);
    std::vector<int> counts(static_cast<std::size_t>(options_.nodes));
    co_await nodes_.all_gather(own, counts);
    const share part{std::accumulate(counts.begin(), counts.begin() + options_.node, 0),
                     std::accumulate(counts.begin(), counts.end(), 0)};
    if (part.world_size > config::max_size) {
      co_await nodes_.close(asio::as_tuple);
      core::raise(errc::limit_exceeded, "their -n add up to {}, but the most is {}",
                  part.world_size, config::max_size);
    }
    send_event(supervisor_.native_handle(), {.part = part});
  }

  /// Waits for the supervisor's exit status, and sends it to the other agents.
  asio::awaitable<void> pass_on_report() {
    outcome own{0, options_.node};
    co_await supervisor_.async_read_some(asio::buffer(own.data(), sizeof(int)));
    if (own[0] == first_failure_[0]) own = first_failure_;
    for (int peer = 0; peer < options_.nodes; ++peer) {
      if (peer != options_.node) co_await nodes_.send(own, peer, asio::as_tuple);
    }
    finish_task();
  }

  asio::awaitable<void> receive_from(int peer) {
    outcome received{};
    const auto [failed] = co_await nodes_.recv(received, peer, asio::as_tuple);
    if (failed) received = {own_failure, failed.ranks().empty() ? peer : failed.ranks().front()};
    if (received[0] != 0 && first_failure_[0] == 0) {
      first_failure_ = received;
      if (received[1] != options_.node) {
        print_error(failed
                        ? about_nodes(std::string(core::cause_of(failed).message()))
                        : fmt::format("node {} failed with status {}", received[1], received[0]));
        send_event(supervisor_.native_handle(), {.part = {}, .failure = received[0]});
      }
    }
    finish_task();
  }

  void finish_task() {
    if (++finished_ == options_.nodes) tasks_.end();
  }

  const options& options_;
  asio::posix::stream_descriptor supervisor_;
  core::scope tasks_;
  communicator nodes_;
  outcome first_failure_{};
  int finished_ = 0;
};

void run_agent(const options& opts, const std::string& secret, int supervisor) try {
  asio::io_context io;
  node self(io.get_executor(), opts, supervisor);
  asio::co_spawn(io, self.run(settings_of(opts, secret)), [](const std::exception_ptr& thrown) {
    if (thrown) std::rethrow_exception(thrown);
  });
  io.run();
} catch (const std::exception& e) {
  std::string_view text = e.what();
  if (constexpr std::string_view known = "connect: "; text.starts_with(known))
    text.remove_prefix(known.size());
  print_error("the nodes cannot meet: " + about_nodes(std::string(text)));
  send_event(supervisor, {.part = {}, .failure = own_failure});
}

}  // namespace

node_agent::node_agent(const options& opts, const std::string& secret) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    core::raise_errno("cannot make a socket");
  socket_ = core::descriptor(ends[0]);
  const core::descriptor far_end(ends[1]);
  run_in_child([&] {
    socket_ = {};
    run_agent(opts, secret, far_end.get());
  });
}

std::optional<node_agent::event> node_agent::take_event() {
  if (!socket_) return std::nullopt;
  event item;
  ssize_t size = recv(socket_.get(), &item, sizeof item, MSG_DONTWAIT);
  // If the agent has exited with our report unread, ECONNRESET comes once, before its last event.
  if (size < 0 && errno == ECONNRESET) size = recv(socket_.get(), &item, sizeof item, MSG_DONTWAIT);
  if (size > 0) return item;
  if (size == 0 || errno != EAGAIN) socket_ = {};
  return std::nullopt;
}

void node_agent::report(int status) {
  if (socket_ && !std::exchange(reported_, true))
    send(socket_.get(), &status, sizeof status, MSG_NOSIGNAL);
}

}  // namespace convene::run
