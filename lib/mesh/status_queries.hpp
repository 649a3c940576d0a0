#pragma once

#include <string_view>

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Finds out which ranks have not started a collective that has waited long, so that its timeout
/// can name them. It alone writes `operation::survey`.
///
/// To *survey* is to send a `status_query` to every rank that is not known to have started. In a
/// small group every rank does so, in one round. In a large one that would take n² frames, so there
/// are three rounds:
/// 1. About log n *witnesses* survey.
/// 2. Each other rank asks a witness, whose `status` lists the ranks that have started.
/// 3. Those ranks survey too, which now takes a query for each late rank.
/// If no witness is waiting, the third round still finds the late ranks.
class status_queries {
 public:
  explicit status_queries(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// How many rounds a group of `size` ranks needs.
  static int rounds_for(int size) noexcept { return size <= max_small_group ? 1 : 3; }

  /// Sends the queries of the collective's `round`, from 1. Leave time for the answers between
  /// rounds. Any but the last may be skipped.
  void query(operation& op, int round);

  // For the other parts only.

  /// Answers a `status_query` from `peer`. `op` is its collective, if that is running here.
  void answer(const context& ctx, int peer, operation* op);

  static bool on(context& ctx, int peer, frames::status frame, std::string_view payload) noexcept;

 private:
  static constexpr int max_small_group = 8;

  void survey(operation& op);
  void ask(const operation& op, int peer);

  protocol& protocol_;
};

}  // namespace convene::mesh
