#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <convene/batch.hpp>
#include <convene/error.hpp>

#include "mesh/signature.hpp"

namespace convene::comm {

/// One call of a batch or a turn, as it travels between ranks.
struct logged_call {
  /// Every rank makes the same calls of all roles but the first two, in the same order.
  enum class role : std::uint64_t {
    send,
    recv,
    collective,
    begin_recording,
    end_recording,
    launch
  };

  bool is_transfer() const noexcept { return what <= role::recv; }

  role what{};
  mesh::signature sig;  ///< `extra` is a transfer's peer, and `count` a recording's number.
};

/// Calls that are made without matching them first, and are compared with the other ranks' later.
///
/// The logs match if all have the same collective calls, and if between any two of those each
/// rank's sends to a peer are that peer's receives from it, in order.
class call_log {
 public:
  /// All that the ranks need to exchange if their logs match.
  struct digest {
    std::uint64_t collectives = 0;  ///< A hash, which is equal on all ranks.
    std::uint64_t balance = 0;      ///< Sends add a hash, and receives subtract the same.
    std::uint32_t calls = 0;
    std::uint32_t uses_gpu = 0;
  };

  /// After this, adding up to `calls` calls allocates nothing.
  void reserve(std::size_t calls) { calls_.reserve(calls); }

  /// `args` are those of a collective, a send or a receive, and have been validated.
  void add(const detail::op_args& args, int rank);
  void add(const batch::entry& transfer);
  void add(logged_call::role what, std::uint64_t recording);

  std::span<const logged_call> calls() const noexcept { return calls_; }
  digest summarise(int rank, int size) const;

  /// Whether the logs that have these digests, one for each rank, match.
  static bool match(std::span<const digest> all) noexcept;

 private:
  void add(logged_call::role what, mesh::signature sig);

  std::vector<logged_call> calls_;
};

/// Returns a `mismatch` that names the first call in which the ranks' logs differ, or no error.
/// `noun` is what its message calls one of them, such as "call".
error first_difference(std::span<const std::span<const logged_call>> logs, std::string_view noun);

}  // namespace convene::comm
