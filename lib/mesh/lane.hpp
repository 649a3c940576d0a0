#pragma once

#include <compare>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <boost/container/deque.hpp>

#include "mesh/exchange.hpp"
#include "mesh/failed_ranges.hpp"
#include "mesh/group.hpp"
#include "mesh/line.hpp"
#include "mesh/shrink.hpp"

namespace convene::mesh {

/// What a lane is opened for. One for a split or a shrink starts with its parent's members, is
/// narrowed once the ranks know who belongs, and is independent of its parent from then on.
enum class lane_kind : std::uint8_t { plain, split, shrink };

/// Tells apart the lanes of one parent. The k-th openings of an id meet.
struct lane_id {
  lane_kind kind = lane_kind::plain;
  std::uint64_t number = 0;
  bool internal = false;  ///< The library's own, which no user's id can name.

  friend auto operator<=>(const lane_id&, const lane_id&) = default;
};

/// One order of operations, shared by a group. It exists here from when the first member opens it
/// until this rank has left it, all have opened it, and no lane of its own needs it.
struct lane : hook<in_mesh>, hook<in_owner>, hook<in_queue>, hook<in_sweep> {
  static constexpr std::uint64_t endless = std::numeric_limits<std::uint64_t>::max();
  static constexpr std::uint64_t nameless = endless;

  /// How deep plain lanes may nest.
  static constexpr int max_depth = 32;

  struct member {
    std::uint64_t name = nameless;  ///< What its frames call the lane.
    std::uint64_t started = 0;      ///< It has started at least this many collectives.
    bool opened = false;
    bool listed = false;   ///< The lane can be found by that name.
    bool left = false;     ///< Or will never open it.
    bool awaited = false;  ///< It has yet to open it, and this rank has.
  };

  /// The openings of one id that some member has yet to match, oldest first.
  class openings {
   public:
    std::span<lane* const> all() const noexcept { return std::span(lanes_).subspan(first_); }
    void push(lane& l) { lanes_.push_back(&l); }
    void pop_oldest() noexcept {
      if (2 * ++first_ < lanes_.size()) return;
      lanes_.erase(lanes_.begin(), lanes_.end() - std::ssize(all()));
      first_ = 0;
    }
    void pop_newest() noexcept { lanes_.pop_back(); }

   private:
    std::vector<lane*> lanes_;
    std::size_t first_ = 0;
  };

  /// Collectives that a sweep has yet to fail.
  struct failing_range {
    std::uint64_t next;
    std::uint64_t end;
    std::uint64_t untold;  ///< The others have yet to hear of those from here to `next`.
    error cause;
    bool tell;
  };

  explicit lane(int mesh_size) : members(static_cast<std::size_t>(mesh_size)) {}

  member& of(int peer) noexcept { return members[static_cast<std::size_t>(peer)]; }
  const member& of(int peer) const noexcept { return members[static_cast<std::size_t>(peer)]; }

  /// A name for it that no other lane of the mesh has, if `peer` has been heard to open it.
  std::uint64_t name_by(int peer) const noexcept {
    return of(peer).name * max_peers + static_cast<std::uint64_t>(peer);
  }

  /// Whether this rank has opened it.
  bool opened() const noexcept { return ranks != nullptr; }

  /// Whether this rank knows its members, and may yet start something on it.
  bool active() const noexcept { return opened() && !forming && !left; }

  /// Whether the members still match their openings of such lanes of it.
  bool admits(lane_kind kind) const noexcept {
    return !orphaned && (!sealed || kind != lane_kind::plain);
  }

  /// The lane of its group: the nearest, from itself up, that is not a plain lane of another.
  lane& root() noexcept {
    lane* l = this;
    while (l->id.kind == lane_kind::plain && l->parent != nullptr) l = l->parent;
    return *l;
  }

  std::uint64_t first_live() const noexcept { return started - live.size(); }

  /// Whether the next collective has no reason yet to fail.
  bool untroubled() const noexcept { return !broken && !lost && !closed && doomed.size() == 0; }

  /// Why no collective can succeed any more, unless it is that a member has left.
  const error& trouble() const noexcept { return broken ? broken : lost; }

  /// Whether a watch ends: there is trouble, or another member waits for this one to shrink.
  bool ends_watches() const noexcept {
    return trouble() || (shrinks && shrinks->others > shrinks->own);
  }

  /// What a watch that has ended reports.
  const error& why_watches_end() const noexcept {
    return trouble() || !shrinks ? trouble() : shrinks->others_cause;
  }

  /// A loss that this rank's user may be reacting to, and that other members may not know of yet.
  const error& known_loss() noexcept { return lost ? lost : root().reported_loss; }

  /// For one that has broken, or that this rank has left.
  error why_unusable() const {
    return broken ? broken
                  : error(errc::closed, "the communicator has been closed", {ranks->rank()});
  }

  /// A group that is still forming may yet leave the lost rank out.
  void hear_of_loss(const error& cause) {
    lane& top = root();
    if (top.opened() && !top.forming && !top.reported_loss) top.reported_loss = cause;
  }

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

  // Who is in it.
  std::shared_ptr<const group> ranks;
  std::vector<member> members;    ///< By peer.
  std::uint64_t name = nameless;  ///< What our frames call it. An orphan from birth sends none.
  bool forming = false;           ///< It has yet to be narrowed.
  bool left = false;              ///< This rank has.

  // What is wrong with it.
  error broken;  ///< Fails every operation.
  error sealed;  ///< Has broken it, and breaks its plain lanes too, present and future.
  error lost;    ///< Fails every collective.
  error closed;  ///< Fails the collectives from `closed_from` on.
  /// In a root: the first loss of a member that another member has told of.
  error reported_loss;
  std::uint64_t closed_from = endless;
  bool orphaned = false;  ///< An ancestor is sealed, so the members may not know it as the same.

  // Its operations.
  std::uint64_t started = 0;
  /// The latest collectives, with null for those that have ended. Unlike the standard deque, an
  /// empty one allocates nothing.
  boost::container::deque<exchange*> live;
  std::map<std::uint64_t, list<arrival, in_queue>> early;  ///< For collectives not begun.
  failed_ranges doomed;
  sweep_list<exchange, in_owner> point_to_point;
  std::unordered_map<std::uint64_t, inbox> tags;  ///< By `tag_key`; none is empty.
  sweep_list<line, in_owner> lines;
  std::map<std::pair<topic, int>, switchboard> boards;  ///< None is empty.
  list<exchange, in_owner> watchers;
  list<exchange, in_owner> committed;  ///< A root's, and those of the lanes beneath it.

  // What its sweep has yet to do, besides the lists above.
  boost::container::deque<failing_range> failing;
  std::optional<std::pair<topic, int>> next_board;
  bool children_tell = false;    ///< Each of its lanes must tell the others that it is sealed.
  std::size_t losses_heard = 0;  ///< How many of the node's `lost_peers_` it knows of.

  std::unique_ptr<shrink_calls> shrinks;  ///< Once any member has called `shrink` on it.
  std::unique_ptr<shrink_state> shrink;   ///< A shrink's, while it is forming.
  std::shared_ptr<ancestry> lineage;
  std::optional<std::uint64_t> agreed_name;  ///< A shrink's; see `name_by`.

  // Its place in the tree of lanes.
  lane* parent = nullptr;
  lane_id id;
  int depth = 0;
  bool unmatched = false;  ///< It is among its parent's `pending`.
  int awaited = 0;         ///< How many members are.
  record kept;             ///< While it is here only for another rank's sake.
  sweep_list<lane, in_owner> children;
  std::map<lane_id, openings> pending;  ///< None is empty.
};

}  // namespace convene::mesh
