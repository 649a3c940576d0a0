#pragma once

// What the ranks and the coordinator say while a group forms. Each message is a u32 length, a type
// and its fields. So that ranks of different versions can say so, `hello` up to its rank, and
// `failed`, never change.

#include <cstdint>
#include <string>
#include <string_view>

#include "core/codec.hpp"
#include "core/net.hpp"

namespace convene::rendezvous {

enum class message_type : std::uint8_t {
  hello,   ///< To the coordinator: the meeting's number, then a `member`.
  failed,  ///< Either way: an error, which ends the meeting.
  joined,  ///< To every rank, for every rank: a `member`.
  linked,  ///< To the coordinator, and from it once all have said it: whether all is on one host.
};

/// What a rank says about itself.
struct member {
  std::uint32_t version = 0;
  int rank = 0;
  int size = 0;
  std::string terms;    ///< Settings that all ranks must share, in words.
  std::string address;  ///< How to link to it; opaque here.
};

void encode(core::encoder& out, const member& m);
member decode_member(core::decoder& in);

/// Adds the length.
std::string frame(const core::encoder& message);

/// Returns a message without its length. Throws `std::system_error`, also if it is too long.
asio::awaitable<std::string> read_message(core::tcp::socket& socket);

/// For last words: writes what fits without waiting, and ignores errors.
void write_now(core::tcp::socket& socket, std::string_view bytes) noexcept;

}  // namespace convene::rendezvous
