#pragma once

#include <cstdint>
#include <unordered_map>

#include "mesh/group.hpp"

namespace convene::mesh {

/// Maps a peer, and an id in the frames on that peer's link, to an object that it does not own.
template <class T>
class id_map {
 public:
  explicit id_map(int peers) : by_peer_(peers) {}

  void add(int peer, std::uint64_t id, T& thing) { by_peer_[peer].all.emplace(id, &thing); }

  void erase(int peer, std::uint64_t id) noexcept {
    by_peer_[peer].all.erase(id);
    by_peer_[peer].recent = nullptr;
  }

  /// Returns null for an unknown id. It caches the last hit, as frames for one id come in runs.
  T* find(int peer, std::uint64_t id) noexcept {
    ids& known = by_peer_[peer];
    if (known.recent != nullptr && known.recent_id == id) return known.recent;
    const auto found = known.all.find(id);
    if (found == known.all.end()) return nullptr;
    known.recent_id = id;
    return known.recent = found->second;
  }

  /// The latest id given out on the link, which the caller maintains. Ids only rise.
  std::uint64_t& last_id(int peer) noexcept { return by_peer_[peer].last; }

  bool has_any(int peer) noexcept { return !by_peer_[peer].all.empty(); }

  std::size_t size() const noexcept {
    std::size_t count = 0;
    for (const ids& known : by_peer_) count += known.all.size();
    return count;
  }

  void clear() noexcept {
    for (ids& known : by_peer_) {
      known.all.clear();
      known.recent = nullptr;
    }
  }

 private:
  struct ids {
    T* recent = nullptr;
    std::uint64_t recent_id = 0;
    std::uint64_t last = 0;
    std::unordered_map<std::uint64_t, T*> all;
  };

  per_peer<ids> by_peer_;
};

}  // namespace convene::mesh
