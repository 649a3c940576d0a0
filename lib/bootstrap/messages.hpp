#pragma once

// The messages between the ranks and the coordinator, with no I/O. Each is a u32 length, a type and
// its fields. The encodings of `coordinator_address`, of `hello` up to its rank, and of `failed`
// must never change, so that ranks of different versions can report the mismatch.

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
  std::uint64_t bootstrap_id = 0;  ///< Random, so that no two groups share it.
  int attempt = 0;
};

std::string encode(const coordinator_address& address);

/// Empty if `text` is malformed.
std::optional<coordinator_address> parse_coordinator_address(std::string_view text);

enum class message_type : std::uint8_t {
  hello,    ///< To the coordinator, in the clear: the version, rank and security of `who`.
  failed,   ///< Either way: `cause`, which ends the bootstrap.
  joined,   ///< To the coordinator, and from it for every rank: `who`.
  linked,   ///< To the coordinator, with the sender's `hosts` entry; from it, with all.
  welcome,  ///< The answer to a `hello`, in the clear. TLS may start after it.
};

/// What a rank says about itself.
struct member {
  std::uint32_t version = 0;
  int rank = 0;
  security_kind security = security_kind::encrypt;
  int size = 0;
  std::string terms;    ///< Settings that all ranks must share, in words.
  std::string address;  ///< Where peers link to this rank. Only the wire-up parses it.
  bool has_gpu = false;
};

struct message {
  message_type type{};
  member who = {};
  error cause = {};
  std::vector<int> hosts = {};  ///< For each rank, the lowest rank that shares its memory.
};

inline constexpr std::size_t length_bytes = 4;
inline constexpr std::size_t max_message_bytes = 8192;

/// The message's bytes, with its length before them.
std::string encode(const message& m);

/// Parses a message's first `length_bytes`. Throws `limit_exceeded` above `max_message_bytes`.
std::size_t parse_length(std::string_view prefix);

/// Parses the bytes after the length; empty if they are malformed. For a `hello` of another
/// `version`, only the version and the rank are filled in.
std::optional<message> parse_message(std::string_view body, std::uint32_t version);

}  // namespace convene::bootstrap
