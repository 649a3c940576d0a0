#include <bit>
#include <deque>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "mesh/network.hpp"
#include "mesh/simulation.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using members = std::vector<int>;

/// A rank that runs the manual's recovery loop: it watches its group, and shrinks it when told to.
struct member {
  explicit member(mesh::protocol& p) : protocol(p), group(&p.world()) {}
  ~member() {
    if (call) protocol.operations.fail(*call, error(errc::closed));
  }

  mesh::protocol& protocol;
  mesh::context* group;  // Null once it has left.
  mesh::context* forming = nullptr;
  std::optional<mesh::operation> call;  // A shrink if it is `forming`, and otherwise a watch.
  bool must_shrink = false;
  std::vector<std::pair<members, std::uint64_t>> history;  // Each with its agreed id.
  error exclusion;
  std::map<int, int> evicted_before_call;
};

class partitioning {
 public:
  partitioning(std::uint64_t seed, outage kind, partition_coverage& seen)
      : dice_(seed),
        fault_dice_(mix(seed)),
        kind_(kind),
        seen_(seen),
        size_((kind == outage::blip ? 3 : 2) +
              dice_.rank(kind == outage::anything && seed % 16 == 0 ? 11 : 6)),
        net_(dice_, size_, mesh::limits::for_size(size_)),
        pace_(std::size_t{4} << fault_dice_.below(7)),
        faults_left_(kind >= outage::anything ? 1 + fault_dice_.below(12) : 0) {
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(net_.protocol_of(rank));
  }

  void run() {
    if (kind_ == outage::blip) begin_blip();
    if (kind_ == outage::lasting) cut_for_good();
    if (kind_ >= outage::anything && fault_dice_.one_in(2)) {
      // With a history of stalls, the lowest ranks are not always the ones preferred.
      for (int left = fault_dice_.rank(size_); left > 0; --left)
        net_.protocol_of(fault_dice_.rank(size_)).stalled(fault_dice_.rank(size_));
      kills_left_ = 1 + fault_dice_.below(2);
      if (fault_dice_.one_in(2)) cut_for_good();
    }
    do {
      settle();
    } while (interfere());
    check_the_histories();
    if (kind_ == outage::blip) check_the_healthy();
    if (kind_ == outage::lasting) check_the_size();
    is_over_ = true;
    settle();
    net_.check_that_nothing_remains();
  }

 private:
  member& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  void settle() {
    const auto step_of = [this](int rank) { return advance(at(rank)); };
    run_until_quiet(
        dice_, size_,
        [this](std::size_t /*step*/) {
          if (!is_over_ && fault_dice_.one_in(pace_)) interfere();
          if (!is_over_ && kills_left_ > 0) kill_an_accepting_rank();
        },
        [&](int rank) { return net_.act(rank, step_of); }, [&] { return net_.step_all(step_of); });
  }

  /// A host with a minority of the ranks goes silent. Its own ranks may be too frozen to notice.
  void begin_blip() {
    for (int left = 1 + fault_dice_.rank((size_ - 1) / 2); left > 0; --left)
      flaky_.insert(fault_dice_.rank(size_));
    const bool is_frozen = fault_dice_.one_in(2);
    for (const int sick : flaky_) {
      for (int other = 0; other < size_; ++other) {
        if (flaky_.contains(other)) continue;
        net_.block(sick, other);
        net_.block(other, sick);
        net_.protocol_of(other).stalled(sick);
        if (!is_frozen) net_.protocol_of(sick).stalled(other);
      }
    }
  }

  void cut_for_good() {
    const std::size_t rarity = 2 + fault_dice_.below(8);
    for (int a = 0; a < size_; ++a) {
      for (int b = 0; b < size_; ++b) {
        if (a != b && fault_dice_.one_in(rarity)) net_.block(a, b);
      }
    }
  }

  /// The worst moment to die is just after helping one side, before the other has learnt of it.
  void kill_an_accepting_rank() {
    const member& m = at(fault_dice_.rank(size_));
    if (m.forming == nullptr || !m.forming->voting || net_.is_dead(m.protocol.rank())) return;
    if (m.forming->voting->rounds.own().accepted_in == 0 || !fault_dice_.one_in(4)) return;
    net_.kill(m.protocol.rank());
    --kills_left_;
  }

  /// Returns false if nothing is left to happen.
  bool interfere() {
    const std::vector<std::pair<int, int>> stalls = net_.stalls();
    if (faults_left_ > 0 && (stalls.empty() || fault_dice_.one_in(2))) {
      --faults_left_;
      inject_fault();
    } else if (stalls.empty()) {
      return false;
    } else if (kind_ != outage::lasting && fault_dice_.one_in(3)) {
      net_.heal();
    } else {
      const auto [rank, peer] = stalls[fault_dice_.below(stalls.size())];
      net_.drop_link(rank, peer, core::host_silent);
    }
    return true;
  }

  void inject_fault() {
    const int a = fault_dice_.rank(size_);
    const int b = (a + 1 + fault_dice_.rank(size_ - 1)) % size_;
    if (net_.is_dead(a)) return;
    if (kind_ == outage::evictions && at(a).group != nullptr && fault_dice_.one_in(3)) {
      mesh::context& group = *at(a).group;
      return at(a).protocol.evictions.evict(group, fault_dice_.rank(group.ranks->size()));
    }
    const std::size_t choice = fault_dice_.below(8);
    if (choice == 0) {
      net_.block(a, b);
    } else if (choice == 1) {
      divide(fault_dice_.below(std::size_t{1} << size_));
    } else if (choice < 4) {
      net_.drop_link(a, b, core::connection_reset);
    } else if (choice < 6) {
      net_.kill(a);
    } else if (choice == 6 && at(a).forming != nullptr) {
      at(a).protocol.operations.fail(*at(a).call, error(errc::cancelled));
    } else {
      at(a).must_shrink = true;
    }
  }

  /// `side` has a bit for each rank.
  void divide(std::size_t side) {
    for (int a = 0; a < size_; ++a) {
      for (int b = 0; b < size_; ++b) {
        if (((side >> a ^ side >> b) & 1U) != 0) net_.block(a, b);
      }
    }
  }

  bool advance(member& m) {
    if (m.group == nullptr) return false;
    if (m.call && m.protocol.operations.has_runnable()) {
      const error failure = m.protocol.operations.take_runnable().failure;
      m.call.reset();
      m.must_shrink = !is_over_;
      if (m.forming != nullptr) end_shrink(m, *std::exchange(m.forming, nullptr), failure);
    } else if (m.call) {
      if (m.forming != nullptr || (!m.must_shrink && !is_over_)) return false;
      m.protocol.operations.fail(*m.call, error(errc::cancelled));
    } else if (is_over_) {
      m.protocol.contexts.leave(*std::exchange(m.group, nullptr));
    } else if (m.must_shrink) {
      m.evicted_before_call = m.group->ensure_votes().evicted;
      m.forming = &m.protocol.votes.begin_shrink(m.call.emplace(), *m.group, true);
    } else {
      m.protocol.operations.begin_watch(m.call.emplace(), *m.group);
    }
    return true;
  }

  void end_shrink(member& m, mesh::context& formed, const error& failure) {
    if (!failure) {
      require(!m.exclusion, "a rank that has been excluded stays so");
      for (const int peer : formed.ranks->peers()) {
        require(!m.evicted_before_call.contains(peer) || formed.is_evicted(peer),
                "an evicted rank is left out, or evicted again");
      }
      m.history.emplace_back(formed.ranks->peers(), formed.agreed_id.value());
      m.protocol.contexts.leave(*std::exchange(m.group, &formed));
      m.must_shrink = false;
      ++seen_.groups;
      return;
    }
    m.protocol.votes.pause(formed);
    if (failure == errc::cancelled) return;
    require(failure == errc::no_quorum || failure == errc::peer_lost, failure.message());
    ++(failure == errc::no_quorum ? seen_.without_quorum : seen_.left_out);
    seen_.evicted += failure.message().find("evicted") != std::string_view::npos ? 1 : 0;
    m.exclusion = failure;
    // A stubborn user calls it again, perhaps after the others have moved on.
    if (fault_dice_.one_in(2)) m.protocol.contexts.leave(*std::exchange(m.group, nullptr));
  }

  void check_the_histories() {
    for (const member& m : ranks_) {
      for (const member& other : ranks_) compare(m, other);
      if (net_.is_dead(m.protocol.rank()) || m.exclusion) continue;
      require(m.forming == nullptr, "every shrink ends");
      for (const int a : m.group->ranks->peers()) {
        if (m.group->of(a).left) continue;
        for (const int b : m.group->ranks->peers()) {
          require(m.group->of(b).left || net_.is_linked(a, b), "every member learns of every loss");
        }
      }
    }
  }

  /// Only a rank that died with its last group unused may have had another than the rest.
  void compare(const member& m, const member& other) const {
    const auto [ours, theirs] = std::ranges::mismatch(m.history, other.history);
    if (ours == m.history.end() || theirs == other.history.end()) return;
    const auto died_with = [this](const member& owner, auto group, const member& bystander) {
      return net_.is_dead(owner.protocol.rank()) && group + 1 == owner.history.end() &&
             std::ranges::count(group->first, bystander.protocol.rank()) == 1;
    };
    require(died_with(m, ours, other) || died_with(other, theirs, m),
            fmt::format("one succession of groups goes on, but rank {} has {} and rank {} has {}",
                        m.protocol.rank(), m.history, other.protocol.rank(), other.history));
  }

  void check_the_healthy() const {
    for (const member& m : ranks_) {
      require(flaky_.contains(m.protocol.rank()) || !m.exclusion,
              fmt::format("rank {} is healthy, and {} are not, but: {}", m.protocol.rank(), flaky_,
                          m.exclusion.message()));
    }
  }

  /// Compares the group with a search of every set. Excluded ranks that leave can give a smaller
  /// set a quorum.
  void check_the_size() const {
    int best = 0;
    for (unsigned set = 1; set < 1U << size_; ++set) {
      const int count = std::popcount(set);
      bool may_go_on = 2 * count > size_ || (2 * count == size_ && (set & 1U) != 0);
      for (int a = 0; a < size_; ++a) {
        for (int b = 0; b < a; ++b)
          may_go_on = may_go_on && ((set >> a & set >> b & 1U) == 0 || net_.is_linked(a, b));
      }
      if (may_go_on) best = std::max(best, count);
    }
    const auto kept = std::ranges::count_if(ranks_, [](const member& m) { return !m.exclusion; });
    require(kept >= best, fmt::format("{} ranks could go on, but {} do", best, kept));
  }

  dice dice_;
  dice fault_dice_;
  outage kind_;
  partition_coverage& seen_;
  int size_;
  network net_;
  std::size_t pace_;  // How many steps there are between two interferences, on average.
  std::size_t faults_left_;
  std::size_t kills_left_ = 0;
  std::deque<member> ranks_;
  std::set<int> flaky_;
  bool is_over_ = false;
};

}  // namespace

void simulate_partition(std::uint64_t seed, outage kind, partition_coverage& seen) {
  partitioning(seed, kind, seen).run();
}

}  // namespace convene::test
