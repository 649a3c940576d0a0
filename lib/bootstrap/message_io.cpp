#include "bootstrap/message_io.hpp"

#include <fcntl.h>

#include <asio/posix/stream_descriptor.hpp>
#include <fmt/ranges.h>

#include "core/codec.hpp"
#include "core/scope.hpp"
#include "net/hmac.hpp"

namespace convene::bootstrap {
namespace {

constexpr auto outcome_check_interval = std::chrono::milliseconds(5);

/// A digest of the job's and the group's names. It is empty for the default group with no job,
/// whose key must be the same in every version, so that ranks can meet and report a mismatch.
std::string digest_of(const settings& opts) {
  // A store on the job's own socket already keeps other jobs out.
  const std::string job = opts.job == opts.job_socket ? "" : opts.job;
  if (job.empty() && opts.name == "default") return {};
  const std::string digest = net::hmac("convene", core::encoder().put(job).put(opts.name).bytes());
  return fmt::format("{:02x}",
                     fmt::join(std::vector<std::uint8_t>(digest.begin(), digest.end()), ""));
}

/// Reads a message, and returns the bytes after its length. `read(n)` must read exactly n bytes.
template <class Read>
asio::awaitable<std::string> read_body(Read read, int sender) {
  const std::string prefix = co_await read(length_bytes);
  std::size_t length = 0;
  try {
    length = parse_length(prefix);
  } catch (const exception& e) {
    throw exception(
        error(e.code(), fmt::format("rank {} sent {}", sender, e.error().message()), {sender}));
  }
  co_return co_await read(length);
}

asio::awaitable<std::string> read_body(net::secure_stream& connection, int sender) {
  return read_body([&connection](std::size_t size) { return connection.read_exactly(size); },
                   sender);
}

message require_message(std::string_view body, std::uint32_t version, int sender) {
  std::optional<message> parsed = parse_message(body, version);
  if (!parsed) throw exception(malformed_message(sender));
  return std::move(*parsed);
}

}  // namespace

std::string key_of(const settings& opts) {
  const std::string digest = digest_of(opts);
  return "convene/" + (digest.empty() ? opts.name : digest);
}

net::credentials credentials_for(const settings& opts, const coordinator_address& where,
                                 std::string secret) {
  return {std::move(secret), "coordinator " + encode(where) + digest_of(opts), where.bootstrap_id,
          opts.is_private()};
}

asio::awaitable<message> read_message(net::stream_socket& socket, std::uint32_t version,
                                      int sender) {
  const auto read = [&socket](std::size_t size) { return net::read_exactly(socket, size); };
  const std::string body = co_await read_body(read, sender);
  co_return require_message(body, version, sender);
}

asio::awaitable<message> read_message(net::secure_stream& connection, std::uint32_t version,
                                      int sender) {
  const std::string body = co_await read_body(connection, sender);
  co_return require_message(body, version, sender);
}

asio::awaitable<message> read_answer_to_hello(net::secure_stream& connection,
                                              std::uint32_t version) {
  while (true) {
    const std::string body = co_await read_body(connection, 0);
    const auto type = core::decoder(body).get<message_type>();
    if (type == message_type::welcome || type == message_type::failed)
      co_return require_message(body, version, 0);
  }
}

error malformed_message(int sender) {
  return error(errc::peer_lost, fmt::format("rank {} sent a malformed message", sender), {sender});
}

asio::awaitable<error> loss_of(int rank, int reporter, net::keepalives& keepalives,
                               net::keepalives::key id) {
  keepalives.await_outcome(id);
  std::optional<core::disconnection> end;
  while (!(end = keepalives.outcome(id))) co_await core::sleep_for(outcome_check_interval);
  const std::string what =
      end->peer_is_gone ? fmt::format("rank {} was lost", rank)
                        : fmt::format("rank {} has lost contact with rank {}", reporter, rank);
  co_return error(errc::peer_lost, fmt::format("{}: {}", what, end->why), {rank});
}

asio::awaitable<void> watch(net::keepalives& keepalives) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  // Asio closes the descriptor that it watches, so it gets a duplicate.
  core::descriptor copy(fcntl(keepalives.fd(), F_DUPFD_CLOEXEC, 0),
                        "cannot watch the keepalive connections");
  asio::posix::stream_descriptor events(executor, copy.get());
  copy.release();
  while (true) {
    co_await events.async_wait(asio::posix::descriptor_base::wait_read);
    keepalives.check();
  }
}

}  // namespace convene::bootstrap
