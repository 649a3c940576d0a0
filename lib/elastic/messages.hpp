#pragma once

// The messages between a `join` and an acceptor, with no I/O. Each is a u32 length, a type and a
// body. After the acceptor's greeting and the handshake, they go in this order:
//
//   caller    hello     in the clear
//   acceptor  welcome   in the clear; TLS may start after it
//   caller    summary   the request, which waits here for `accept`
//   acceptor  taken
//   acceptor  summary   once `admit` has begun
//   both      records   once with their members' addresses, and once with their hosts
//
// The acceptor may send `failed` or `retry` in place of any, and the caller `failed`. The encodings
// of the greeting, `hello` and `failed` must never change, so that versions can report a mismatch.

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <convene/settings.hpp>

namespace convene::elastic {

enum class message_type : std::uint8_t {
  hello,
  failed,  ///< The body is an error, which ends the `join`.
  retry,   ///< The body is an error, after which the caller calls again.
  welcome,
  summary,
  taken,
  records,
};

/// How long a request waits for `accept`. The acceptor then sends a `retry`, so that one whose
/// owner is stuck does not keep callers from the others.
inline constexpr std::chrono::seconds time_in_queue(2);
inline constexpr std::string_view not_accepted = "an acceptor answers, but nobody calls its accept";

struct message {
  message_type type{};
  std::string body;
};

/// The greeting has the acceptor's random id. The handshake covers it, and without a secret it
/// names the socket of the one that the acceptor has made up.
inline constexpr std::size_t greeting_bytes = 16;
std::string encode_greeting(std::uint64_t id);
std::optional<std::uint64_t> parse_greeting(std::string_view bytes);

struct hello {
  std::uint32_t version = 0;
  security_kind security{};  ///< The setting for this connection.
};

std::string encode(const hello& said);

/// For a `hello` of another `version`, only the version is filled in.
std::optional<hello> parse_hello(std::string_view body, std::uint32_t version);

/// What a root says about its group.
struct group_summary {
  int size = 0;
  std::uint64_t epoch = 0;
  security_kind security{};  ///< That of the group's own world.
  std::string terms;         ///< Settings that both groups must share, in words.
  std::string address;       ///< Where other hosts reach the root; empty if it does not know.
  std::string note;
};

std::string encode(const group_summary& summary);
std::optional<group_summary> parse_summary(std::string_view body);

/// The most bytes in the body of any message but `records`.
inline constexpr std::size_t max_body_bytes = 8192;

}  // namespace convene::elastic
