#include <bit>
#include <deque>
#include <set>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "mesh/protocol.hpp"

namespace convene::test {
namespace {

/// Ranks that have begun one collective, and know nothing yet of each other. A late rank has not
/// begun it, and neither reads nor writes.
class waiting_group {
 public:
  waiting_group(int size, std::set<int> late) : late_(std::move(late)) {
    for (int rank = 0; rank < size; ++rank) {
      mesh::protocol& p = ranks_.emplace_back(rank, size, mesh::limits::for_size(size), pool_);
      for (int peer = 0; peer < size; ++peer) p.peers.set_link(peer, 16384, nullptr);
      mesh::operation& op = ops_.emplace_back();
      if (!late_.contains(rank)) p.operations.begin_collective(op, p.world(), {});
    }
  }

  /// Returns how many frames were sent.
  std::size_t run_rounds(int first = 1) {
    std::size_t frames = 0;
    const int size = static_cast<int>(ranks_.size());
    for (int round = first; round <= mesh::status_queries::rounds_for(size); ++round) {
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank)
        ranks_[rank].queries.query(ops_[rank], round);
      while (const std::size_t sent = deliver()) frames += sent;
    }
    return frames;
  }

  bool all_name_the_late_ranks() const {
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (ops_[rank].ctx != nullptr &&
          !std::ranges::equal(ranks_[rank].operations.awaited(ops_[rank]), late_))
        return false;
    }
    return true;
  }

 private:
  std::size_t deliver() {
    std::size_t sent = 0;
    for (mesh::protocol& from : ranks_) {
      for (const int peer : std::exchange(from.peers.new_writers(), {})) {
        for (std::array<link::frame, 1> frame; from.outgoing(peer, frame, 1) == 1; ++sent) {
          link::frame_head head{};
          std::memcpy(&head, frame[0].head.data(), sizeof head);
          mesh::protocol& to = ranks_[static_cast<std::size_t>(peer)];
          if (!late_.contains(peer) && !to.received(from.rank(), head, frame[0].payload.data()))
            FAIL("a frame was refused");
          from.written(peer, frame[0].size());
        }
      }
    }
    return sent;
  }

  std::set<int> late_;
  core::pool pool_;
  std::deque<mesh::protocol> ranks_;
  std::deque<mesh::operation> ops_;
};

TEST_CASE("every rank finds the one late rank, with about n log n frames") {
  const int size = GENERATE(2, 8, 9, 64, 255);
  const int late = GENERATE_COPY(0, 1, size - 1);
  CAPTURE(size, late);
  waiting_group group(size, {late});
  const auto n = static_cast<std::size_t>(size);
  CHECK(group.run_rounds() <= n * (2 * std::bit_width(n) + 6));
  CHECK(group.all_name_the_late_ranks());
}

TEST_CASE("late ranks are all found when they include every witness") {
  std::set<int> late;
  for (int rank = 0; rank < 64; rank += 3) late.insert(rank);
  waiting_group group(64, late);
  group.run_rounds();
  CHECK(group.all_name_the_late_ranks());
}

TEST_CASE("the last round of queries is enough by itself") {
  waiting_group group(40, {3, 17});
  group.run_rounds(3);
  CHECK(group.all_name_the_late_ranks());
}

}  // namespace
}  // namespace convene::test
