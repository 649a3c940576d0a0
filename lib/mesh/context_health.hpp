#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include <convene/error.hpp>

namespace convene::mesh {

/// A sequence number that no collective reaches.
inline constexpr std::uint64_t endless = std::numeric_limits<std::uint64_t>::max();

/// What is wrong with a context. It only gets worse, and each state keeps its first cause.
class context_health {
 public:
  /// Each state implies the ones before it.
  enum class state : std::uint8_t {
    intact,
    broken,    ///< Every operation on the context fails.
    aborted,   ///< Every operation on its lanes, present and future, fails too.
    orphaned,  ///< The members' openings may no longer match, as after an ancestor's abort.
  };

  /// Returns the previous state.
  state worsen(state to, const error& cause) noexcept {
    if (state_ == state::intact) why_broken_ = cause;
    if (state_ < state::aborted && to >= state::aborted) why_aborted_ = cause;
    return std::exchange(state_, std::max(state_, to));
  }

  // These return the cause, which is empty until the context reaches that state.
  const error& broken() const noexcept { return why_broken_; }
  const error& aborted() const noexcept { return why_aborted_; }
  bool is_orphaned() const noexcept { return state_ == state::orphaned; }

  /// A lost member fails every collective. Sends between the other members continue.
  void lose_member(const error& cause) noexcept {
    if (!why_lost_) why_lost_ = cause;
  }
  const error& lost() const noexcept { return why_lost_; }

  /// A member that leaves fails the collectives that it has not started, from number `first` on.
  void close_from(std::uint64_t first, const error& cause) noexcept {
    closed_from_ = first;
    why_closed_ = cause;
  }
  std::uint64_t closed_from() const noexcept { return closed_from_; }
  const error& member_left() const noexcept { return why_closed_; }

  /// Why no collective can succeed any more, or empty. It does not cover `member_left`.
  const error& failure() const noexcept { return why_broken_ ? why_broken_ : why_lost_; }

 private:
  state state_ = state::intact;
  std::uint64_t closed_from_ = endless;
  error why_broken_;
  error why_lost_;
  error why_closed_;
  error why_aborted_;
};

}  // namespace convene::mesh
