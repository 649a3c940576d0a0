#include "elastic/caller.hpp"

#include <charconv>

#include <fmt/ranges.h>

#include "bootstrap/local_secret.hpp"
#include "mesh/frames.hpp"

namespace convene::elastic {
namespace {

constexpr std::string_view host_setting = "host (MASTER_ADDR)";

host_and_port parse_acceptor(std::string_view text, std::uint16_t default_port) {
  host_and_port parsed{std::string(text), default_port};
  // An IPv6 address has several colons, so it needs brackets before a port.
  const std::size_t colon = text.rfind(':');
  if (colon != text.npos && colon > 0 && (text.find(':') == colon || text[colon - 1] == ']') &&
      text.find("://") == text.npos) {
    const auto [end, fault] = std::from_chars(&text[colon] + 1, text.end(), parsed.port);
    if (fault != std::errc() || end != text.end())
      core::raise(errc::invalid_argument, "{} has \"{}\", whose port is not from 1 to 65535",
                  host_setting, text);
    parsed.host.resize(colon);
  }
  bootstrap::check_host(parsed.host, host_setting);
  if (parsed.port != 0) return parsed;
  core::raise(errc::invalid_argument,
              "there is no port for \"{}\": set config::port (MASTER_PORT), or write host:port",
              parsed.host);
}

/// Adapts a read for `core::first_of`, which would turn a system's error into one that is final.
asio::awaitable<void> read_into(connection& from, std::optional<message>& into,
                                std::string& finding) try {
  into = co_await from.read();
} catch (const std::system_error& e) {
  into.reset();
  if (e.code() != asio::error::operation_aborted)
    finding = fmt::format("the acceptor has gone ({})", bootstrap::reason_to_retry(e));
}

/// Returns if the acceptor has asked for another call, and otherwise throws its error.
std::string reason_to_call_again(const message& answer) {
  const error cause = error_in(answer);
  if (answer.type == message_type::failed) throw exception(cause);
  return std::string(cause.message());
}

}  // namespace

std::vector<host_and_port> parse_acceptors(const config& where) {
  constexpr std::string_view separators = ", \t\r\n";
  const std::string_view list = where.host;
  std::vector<host_and_port> all;
  for (std::size_t end = 0, first = 0;
       (first = list.find_first_not_of(separators, end)) != list.npos;) {
    end = list.find_first_of(separators, first);
    all.push_back(parse_acceptor(list.substr(first, end - first), where.port));
  }
  if (all.empty()) core::raise(errc::invalid_argument, "{} names no acceptor", host_setting);
  return all;
}

caller::caller(const config& where, group_summary own) : where_(where), own_(std::move(own)) {
  for (const host_and_port& one : parse_acceptors(where))
    targets_.push_back({.where = one, .resolver = {one.host, one.port}});
}

asio::awaitable<other_root> caller::call() {
  core::backoff pause;
  while (true) {
    for (target& t : targets_) {
      std::vector<net::tcp::endpoint> endpoints;
      try {
        endpoints = co_await t.resolver.resolve();
      } catch (const std::system_error& e) {
        t.finding = bootstrap::reason_to_retry(e);
      }
      for (const net::tcp::endpoint& endpoint : endpoints) {
        const bool was_queued = co_await try_endpoint(t, endpoint);
        if (was_queued) pause = {};
        if (found_) co_return std::move(*found_);
      }
    }
    co_await pause.wait();
  }
}

std::string caller::status() const {
  std::vector<std::string> parts;
  parts.reserve(targets_.size());
  for (const target& t : targets_)
    parts.push_back(fmt::format("at {} port {}, {}", t.where.host, t.where.port, t.finding));
  return fmt::format("{}", fmt::join(parts, "; "));
}

/// Sets `found_` if the request is taken up there. Returns whether an acceptor has queued it.
asio::awaitable<bool> caller::try_endpoint(target& t, net::tcp::endpoint endpoint) try {
  std::optional<connection> made;
  co_await core::first_of(introduce(endpoint, made, t.finding),
                          core::sleep_for(bootstrap::connect_timeout));
  if (!made) co_return false;
  made->write(message_type::summary, encode(own_));
  co_await made->flush();
  t.finding = not_accepted;
  // This limit is for an acceptor whose whole process is stopped. Any other answers sooner.
  std::optional<message> answer;
  co_await core::first_of(read_into(*made, answer, t.finding), core::sleep_for(2 * time_in_queue));
  if (answer && answer->type == message_type::taken) {
    t.finding = "the request has been accepted, but no group has admitted it";
    co_await read_into(*made, answer, t.finding);
  }
  if (!answer) co_return false;
  if (answer->type == message_type::summary) {
    found_.emplace(other_root{std::move(*made), require_valid(parse_summary(answer->body))});
  } else {
    t.finding = reason_to_call_again(*answer);
  }
  co_return true;
} catch (const std::system_error& e) {
  if (e.code() == asio::error::operation_aborted) throw;
  t.finding = fmt::format("its answer is malformed ({})", bootstrap::reason_to_retry(e));
  co_return false;
}

/// Sets `made` if an acceptor is ready for the request, and otherwise `finding`.
asio::awaitable<void> caller::introduce(net::tcp::endpoint endpoint,
                                        std::optional<connection>& made, std::string& finding) const
    try {
  net::stream_socket socket = co_await net::connect(endpoint, bootstrap::connect_timeout / 2);
  finding = "what listens there does not answer as an acceptor";
  const std::string greeting = co_await net::read_exactly(socket, greeting_bytes);
  const std::optional<std::uint64_t> id = parse_greeting(greeting);
  if (!id) co_return;
  std::string made_up;
  if (is_private(where_)) made_up = co_await bootstrap::fetch_secret(*id);
  const net::credentials own = credentials_for(where_, *id, std::move(made_up));
  const net::identity self;
  std::string key =
      co_await net::authenticate(socket, own, self, "the acceptor at " + net::to_string(endpoint));
  connection opened(std::move(socket), net::tls_session::role::client, std::move(key));
  opened.write(message_type::hello, encode(hello{mesh::protocol_version, where_.security}));
  const message answer = co_await opened.read();
  if (answer.type != message_type::welcome) {
    finding = reason_to_call_again(answer);
    co_return;
  }
  if (where_.security == security_kind::encrypt) co_await opened.stream().negotiate();
  made.emplace(std::move(opened));
} catch (const std::system_error& e) {
  if (e.code() != asio::error::operation_aborted)
    finding = fmt::format("no acceptor answers ({})", bootstrap::reason_to_retry(e));
}

}  // namespace convene::elastic
