#include <deque>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "mesh/network.hpp"
#include "mesh/simulation.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

constexpr std::size_t questions = 3;

/// A rank that asks each question until it has the answer, or a final error.
struct voter {
  explicit voter(mesh::protocol& p) : protocol(p), group(&p.world()) {}
  ~voter() {
    if (call) protocol.operations.fail(*call, error(errc::closed));
  }

  mesh::protocol& protocol;
  mesh::context* group;  // Null once it has left.
  mesh::context* votes = nullptr;
  std::optional<mesh::operation> call;
  std::size_t voted = 0;  // On how many questions.
  std::vector<bool> answers;
  bool leaves_early = false;
};

class agreeing {
 public:
  agreeing(std::uint64_t seed, injection injected, coverage& seen)
      : seed_(seed),
        dice_(seed),
        fault_dice_(mix(seed) + injected.step.value_or(0)),
        injected_(injected),
        seen_(seen),
        size_(2 + dice_.rank(5)),
        net_(dice_, size_, mesh::limits::for_size(size_)),
        more_faults_(injected.step || injected.kind == fault::none ? 0 : fault_dice_.below(5)) {
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(net_.protocol_of(rank));
  }

  std::size_t run() {
    const std::size_t when = injected_.step.value_or(fault_dice_.amount(600));
    const auto step_of = [this](int rank) { return advance(at(rank)); };
    const auto before = [&](std::size_t step) {
      if (step == when) inject(injected_.kind);
      if (step <= when || more_faults_ == 0 || !fault_dice_.one_in(20)) return;
      --more_faults_;
      constexpr std::array kinds{fault::cancellation, fault::death, fault::cut, fault::eviction};
      inject(kinds[fault_dice_.below(kinds.size())]);
    };
    const std::size_t steps = run_until_quiet(
        dice_, size_, before, [&](int rank) { return net_.act(rank, step_of); },
        [&] { return net_.step_all(step_of); });
    check_the_end();
    return steps;
  }

 private:
  voter& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  bool flag_of(int rank, std::size_t question) const {
    return mix(mix(seed_ + question) + static_cast<std::uint64_t>(rank)) % 16 != 0;
  }

  void inject(fault kind) {
    const int rank = fault_dice_.rank(size_);
    const int other = (rank + 1 + fault_dice_.rank(size_ - 1)) % size_;
    voter& v = at(rank);
    if (kind == fault::none || net_.is_dead(rank) || v.group == nullptr) return;
    has_had_a_fault_ = true;
    may_lose_a_vote_ |= kind != fault::cancellation && kind != fault::abort;
    may_divide_ |= kind == fault::cut || kind == fault::eviction;
    if (kind == fault::death) net_.kill(rank);
    if (kind == fault::early_leave) v.leaves_early = true;
    if (kind == fault::abort) v.protocol.failures.abort(*v.group, error(errc::aborted));
    if (kind == fault::eviction) v.protocol.evictions.evict(*v.group, other);
    if (kind == fault::cancellation && v.call)
      v.protocol.operations.fail(*v.call, error(errc::cancelled));
    if (kind == fault::cut) cut(fault_dice_.one_in(2) ? 1U << rank | 1U << other : 0, rank);
  }

  /// Ends the link between the two ranks in `pair`, or with none, those of a side that has `rank`.
  void cut(unsigned pair, int rank) {
    const std::size_t side = fault_dice_.below(std::size_t{1} << size_) | std::size_t{1} << rank;
    for (int a = 0; a < size_; ++a) {
      for (int b = 0; b < size_; ++b) {
        const bool is_cut = pair != 0 ? a != b && (1U << a | 1U << b) == pair
                                      : (side >> a & 1U) != (side >> b & 1U);
        if (is_cut && !net_.is_dead(a) && (side >> a & 1U) != 0)
          net_.drop_link(a, b, core::connection_reset);
      }
    }
  }

  bool advance(voter& v) {
    if (v.call) return v.protocol.operations.has_runnable() && end_call(v);
    if (v.group == nullptr) return false;
    if (v.leaves_early || v.answers.size() == questions) {
      v.protocol.contexts.leave(*std::exchange(v.group, nullptr));
    } else {
      v.voted = v.answers.size() + 1;
      v.votes = &v.protocol.votes.begin_agree(v.call.emplace(), *v.group, true,
                                              flag_of(v.protocol.rank(), v.answers.size()));
    }
    return true;
  }

  bool end_call(voter& v) {
    const error failure = v.protocol.operations.take_runnable().failure;
    v.call.reset();
    if (!failure) {
      v.answers.push_back(v.protocol.votes.end_agree(*v.votes));
      check_answer(v.answers.size() - 1, v.answers.back());
      return true;
    }
    ++seen_.failures;
    v.protocol.votes.pause(*v.votes);
    if (failure == errc::cancelled) return true;
    require(may_divide_ && (failure == errc::no_quorum || failure == errc::peer_lost),
            fmt::format("only a cut or an eviction is a final error, but: {}", failure.message()));
    v.leaves_early = true;
    return true;
  }

  void check_answer(std::size_t question, bool answer) {
    bool all_true = true;
    for (int rank = 0; rank < size_; ++rank)
      all_true = all_true && at(rank).voted > question && flag_of(rank, question);
    require(!answer || all_true, "the answer is true only if every member has voted true");
    require(answer || !all_true || may_lose_a_vote_, "it is false only for a reason");
    ++(answer ? seen_.agreed_true : seen_.agreed_false);
    seen_.agreed_after_a_fault += answer && has_had_a_fault_ ? 1 : 0;
  }

  void check_the_end() {
    for (const voter& v : ranks_) {
      require(!v.call || net_.is_dead(v.protocol.rank()), "every agree ends");
      for (const voter& other : ranks_) {
        // Without a division, even a rank that has died had the answer that the others get.
        if (may_divide_ && (net_.is_dead(v.protocol.rank()) || net_.is_dead(other.protocol.rank())))
          continue;
        const auto [ours, theirs] = std::ranges::mismatch(v.answers, other.answers);
        require(ours == v.answers.end() || theirs == other.answers.end(),
                fmt::format("ranks agree, but {} has {} and {} has {}", v.protocol.rank(),
                            v.answers, other.protocol.rank(), other.answers));
      }
    }
    net_.check_that_nothing_remains();
  }

  std::uint64_t seed_;
  dice dice_;
  dice fault_dice_;
  injection injected_;
  coverage& seen_;
  int size_;
  network net_;
  std::size_t more_faults_;
  std::deque<voter> ranks_;
  bool has_had_a_fault_ = false;
  bool may_lose_a_vote_ = false;
  bool may_divide_ = false;
};

}  // namespace

std::size_t simulate_agreeing(std::uint64_t seed, injection injected, coverage& seen) {
  return agreeing(seed, injected, seen).run();
}

}  // namespace convene::test
