#pragma once

// What the ranks and the coordinator say while a group forms. Each message is a u32 length, a type
// and its fields. So that ranks of different versions can say so, `coordinator_address`, `hello` up
// to its rank, and `failed` never change. There is no I/O here.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <convene/error.hpp>
#include <convene/settings.hpp>

namespace convene::bootstrap {

/// What the store holds for a group, as text: how to find its coordinator.
struct coordinator_address {
  std::string host;
  std::uint16_t port = 0;
  std::uint64_t bootstrap_id = 0;  ///< Random.
  int attempt = 0;
};

std::string encode(const coordinator_address& address);

/// Empty if `text` is malformed.
std::optional<coordinator_address> parse_coordinator_address(std::string_view text);

enum class message_type : std::uint8_t {
  hello,    ///< To the coordinator, in the clear: the version, rank and security of `who`.
  failed,   ///< Either way: `cause`, which ends the bootstrap.
  joined,   ///< To the coordinator, and from it for every rank: `who`.
  linked,   ///< To the coordinator, with one of `hosts`; and from it, with every rank's.
  welcome,  ///< The answer to a `hello`, in the clear. TLS may start after it.
};

/// What a rank says about itself.
struct member {
  std::uint32_t version = 0;
  int rank = 0;
  security_kind security = security_kind::encrypt;
  int size = 0;
  std::string terms;    ///< Settings that all ranks must share, in words.
  std::string address;  ///< How to link to it; opaque here.
};

struct message {
  message_type type{};
  member who = {};
  error cause = {};
  std::vector<int> hosts = {};  ///< The lowest rank that shares memory with a rank.
};

inline constexpr std::size_t length_bytes = 4;
inline constexpr std::size_t max_message_bytes = 8192;

/// The message's bytes, with its length before them.
std::string encode(const message& m);

/// Takes the first `length_bytes` of a message. Throws `exception` (`limit_exceeded`).
std::size_t parse_length(std::string_view prefix);

/// Takes the bytes after the length, and is empty if that is malformed. Of a `hello` that is not of
/// this `version`, it gives only the version and the rank.
std::optional<message> parse_message(std::string_view body, std::uint32_t version);

}  // namespace convene::bootstrap
