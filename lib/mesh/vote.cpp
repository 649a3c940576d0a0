#include "mesh/vote.hpp"

#include <array>
#include <cstring>
#include <type_traits>

#include "core/codec.hpp"

namespace convene::mesh {
namespace {

// A set is an array of little-endian words, so its first bytes hold the lowest peers.
static_assert(std::is_trivially_copyable_v<peer_set> && sizeof(peer_set) == max_peers / 8);

std::size_t bytes_for(int mesh_size) noexcept {
  return (static_cast<std::size_t>(mesh_size) + 7) / 8;
}

template <class Vote>
auto sets_of(Vote& v) noexcept {
  return std::array{&v.links.linked, &v.links.gone, &v.links.suspects, &v.proposal, &v.accepted};
}

}  // namespace

std::string encode(const vote& v, int mesh_size) {
  core::encoder out;
  for (const peer_set* set : sets_of(v))
    out.append({reinterpret_cast<const char*>(set), bytes_for(mesh_size)});
  out.put(v.own_id).put(v.accepted_id);
  out.put(v.accepted_in).put(v.own_flag).put(v.accepted_flag);
  return out.put(v.has_quorum).put(v.decided).bytes();
}

std::optional<vote> parse_vote(std::string_view bytes, int mesh_size) {
  core::decoder in(bytes);
  vote v;
  for (peer_set* set : sets_of(v)) {
    const std::string_view bits = in.take(bytes_for(mesh_size));
    if (in.ok()) std::memcpy(static_cast<void*>(set), bits.data(), bits.size());
  }
  v.own_id = in.get<std::uint64_t>();
  v.accepted_id = in.get<std::uint64_t>();
  v.accepted_in = in.get<std::uint32_t>();
  v.own_flag = in.get<std::uint8_t>() != 0;
  v.accepted_flag = in.get<std::uint8_t>() != 0;
  v.has_quorum = in.get<std::uint8_t>() != 0;
  v.decided = in.get<std::uint8_t>() != 0;
  return in.finished() ? std::optional(v) : std::nullopt;
}

}  // namespace convene::mesh
