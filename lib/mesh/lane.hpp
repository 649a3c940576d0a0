#pragma once

#include <deque>
#include <limits>
#include <map>
#include <unordered_map>
#include <vector>

#include "mesh/exchange.hpp"
#include "mesh/failed_ranges.hpp"

namespace convene::mesh {

/// One order of operations, shared by all ranks. It exists here from the first frame or local use
/// until every rank has left it.
struct lane {
  static constexpr std::uint64_t endless = std::numeric_limits<std::uint64_t>::max();

  struct member {
    std::uint64_t started = 0;  ///< It has started at least this many collectives.
    bool left = false;
  };

  lane(std::uint64_t id, int size) : key(id), members(static_cast<std::size_t>(size)) {}

  member& of(int rank) noexcept { return members[static_cast<std::size_t>(rank)]; }

  std::uint64_t first_live() const noexcept { return started - live.size(); }

  /// Whether the next collective has no reason yet to fail.
  bool untroubled() const noexcept { return !broken && !lost && !closed && doomed.size() == 0; }

  /// Counts a collective that began and ended without an exchange.
  void skip() {
    ++started;
    if (!live.empty()) live.push_back(nullptr);
  }

  /// The collective with that number, if it has begun here and not ended.
  exchange* find(std::uint64_t sequence) const noexcept {
    return sequence < started && sequence >= first_live() ? live[sequence - first_live()] : nullptr;
  }

  static std::uint64_t tag_key(int peer, std::uint64_t tag) noexcept {
    return static_cast<std::uint64_t>(peer) << 32U | static_cast<std::uint32_t>(tag);
  }

  /// Drops the inbox of that peer and tag if it is empty.
  void tidy(int peer, std::uint64_t tag) noexcept {
    const auto box = tags.find(tag_key(peer, tag));
    if (box != tags.end() && box->second.posted.empty() && box->second.arrived.empty())
      tags.erase(box);
  }

  std::uint64_t key;
  std::vector<member> members;
  bool left = false;  ///< This rank has.
  error broken;       ///< Fails every operation.
  error lost;         ///< Fails every collective.
  error closed;       ///< Fails the collectives from `closed_from` on.
  std::uint64_t closed_from = endless;

  std::uint64_t started = 0;
  std::deque<exchange*> live;  ///< The latest collectives, with null for those that have ended.
  std::map<std::uint64_t, list<arrival, in_queue>> early;  ///< For collectives not begun.
  failed_ranges doomed;

  list<exchange, in_owner> point_to_point;
  std::unordered_map<std::uint64_t, inbox> tags;  ///< By `tag_key`; none is empty.
};

}  // namespace convene::mesh
