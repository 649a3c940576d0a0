#include <deque>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "mesh/network.hpp"
#include "mesh/simulation.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

constexpr std::size_t shrinks = 3;

/// A rank that shrinks its group, then the result, and so on. After a failure it tries again, or
/// leaves.
struct survivor {
  explicit survivor(mesh::protocol& p) : protocol(p), held{&p.world()} {}
  ~survivor() {
    if (call) protocol.operations.fail(*call, error(errc::closed));
  }

  mesh::protocol& protocol;
  std::vector<mesh::context*> held;  // The last is the newest.
  mesh::context* forming = nullptr;
  std::optional<mesh::operation> call;
  std::vector<std::vector<int>> groups;
  bool continues = false;  // Its call goes on with the votes of one that failed.
  bool leaves_early = false;
  bool left_after_failure = false;  // The others may have decided with it before it left.
};

class shrinking {
 public:
  shrinking(std::uint64_t seed, injection injected, coverage& seen)
      : dice_(seed),
        fault_dice_(mix(seed) + injected.step.value_or(0)),
        injected_(injected),
        seen_(seen),
        size_(3 + dice_.rank(5)),
        net_(dice_, size_, mesh::limits::for_size(size_)) {
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(net_.protocol_of(rank));
    if (!dice_.one_in(4)) net_.kill(first_victim_ = dice_.rank(size_));
  }

  std::size_t run() {
    const std::size_t when = injected_.step.value_or(fault_dice_.amount(500));
    const auto step_of = [this](int rank) { return advance(at(rank)); };
    const std::size_t steps = run_until_quiet(
        dice_, size_,
        [&](std::size_t step) {
          if (step == when) inject(at(fault_dice_.rank(size_)));
          if (injected_.kind == fault::death && !injected_.step) kill_decided_ranks();
          if (injected_.kind == fault::cancellation && !injected_.step) cancel_and_kill();
        },
        [&](int rank) { return net_.act(rank, step_of); }, [&] { return net_.step_all(step_of); });
    check_the_end();
    return steps;
  }

 private:
  survivor& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  /// The worst moment to die is with a decision sent to only some members.
  void kill_decided_ranks() {
    for (survivor& s : ranks_) {
      if (s.call && s.call->ctx == nullptr && fault_dice_.one_in(30)) net_.kill(s.protocol.rank());
      if (fault_dice_.one_in(2000)) net_.kill(s.protocol.rank());
    }
  }

  void cancel_and_kill() {
    survivor& s = at(fault_dice_.rank(size_));
    if (cancellations_ == 6 || !s.call || !fault_dice_.one_in(30)) return;
    ++cancellations_;
    inject(s);
    if (fault_dice_.one_in(4))
      net_.kill(fault_dice_.one_in(2) ? s.protocol.rank() : fault_dice_.rank(size_));
  }

  void inject(survivor& s) {
    if (net_.is_dead(s.protocol.rank())) return;
    if (injected_.kind == fault::death) net_.kill(s.protocol.rank());
    if (injected_.kind == fault::early_leave) s.leaves_early = true;
    if (injected_.kind == fault::cancellation && s.call)
      s.protocol.operations.fail(*s.call, error(errc::cancelled));
    if (injected_.kind == fault::abort && !s.held.empty())
      s.protocol.failures.abort(*s.held.back(), error(errc::aborted));
  }

  bool advance(survivor& s) {
    if (s.call) return s.protocol.operations.has_runnable() && end_call(s);
    if (s.held.empty()) return false;
    const bool finished = s.leaves_early || s.groups.size() == shrinks;
    if (finished || (s.held.size() > 1 && dice_.one_in(2))) {
      s.protocol.contexts.leave(*s.held.front());
      s.held.erase(s.held.begin());
    } else {
      const auto& calls = s.held.back()->votes;
      s.continues = calls && !calls->unfinished.empty();
      s.forming = &s.protocol.votes.begin_shrink(s.call.emplace(), *s.held.back(), true);
    }
    return true;
  }

  bool end_call(survivor& s) {
    const error failure = s.protocol.operations.take_runnable().failure;
    s.call.reset();
    ++(failure ? seen_.failures : seen_.successes);
    if (failure) {
      require(injected_.kind == fault::cancellation && failure == errc::cancelled,
              fmt::format("a shrink fails only if it is cancelled, but: {}", failure.message()));
      seen_.shrinks_cancelled_late += s.forming->voting->rounds.own().accepted_in != 0 ? 1 : 0;
      s.protocol.votes.pause(*s.forming);
      s.left_after_failure = s.leaves_early = fault_dice_.one_in(8);
      return true;
    }
    seen_.shrinks_continued += s.continues ? 1 : 0;
    s.held.push_back(s.forming);
    const std::vector<int>& peers = s.groups.emplace_back(s.forming->ranks->peers());
    for (const int peer : peers) {
      require(peer != first_victim_, "a rank that never called it is no member");
      seen_.shrinks_with_a_dead_member += net_.is_dead(peer) ? 1 : 0;
    }
    return true;
  }

  void check_the_end() {
    net_.check_that_nothing_remains();
    for (const survivor& s : ranks_) {
      if (net_.is_dead(s.protocol.rank())) continue;
      require(!s.call, "every shrink ends");
      for (const survivor& other : ranks_) {
        if (!net_.is_dead(other.protocol.rank())) compare(s, other);
      }
    }
  }

  static void compare(const survivor& s, const survivor& other) {
    for (std::size_t i = 0; i < s.groups.size(); ++i) {
      const bool member = std::ranges::count(s.groups[i], other.protocol.rank()) == 1;
      if (i < other.groups.size()) {
        require(s.groups[i] == other.groups[i],
                fmt::format("survivors agree, but have [{}] and [{}]", fmt::join(s.groups[i], " "),
                            fmt::join(other.groups[i], " ")));
        require(member, "no survivor is left out");
      } else if (i > other.groups.size() || !other.left_after_failure) {
        require(!member, "a rank that has left is no member");
      }
    }
  }

  dice dice_;
  dice fault_dice_;
  injection injected_;
  coverage& seen_;
  int size_;
  network net_;
  std::deque<survivor> ranks_;
  int first_victim_ = -1;
  int cancellations_ = 0;
};

}  // namespace

std::size_t simulate_shrinking(std::uint64_t seed, injection injected, coverage& seen) {
  return shrinking(seed, injected, seen).run();
}

}  // namespace convene::test
