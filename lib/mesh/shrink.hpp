#pragma once

#include <cstdint>
#include <vector>

#include <convene/error.hpp>

#include "mesh/consensus.hpp"

namespace convene::mesh {

struct exchange;
struct lane;

/// The calls of `shrink` on one lane. They are numbered from 1, and the members' k-th calls meet.
struct shrink_calls {
  /// The latest call of which another member has told, and the reason that it gave.
  struct news {
    std::uint64_t number = 0;
    error cause;
  };

  std::uint64_t own = 0;  ///< How many this rank has made.
  news begun;
  news failed;
  error exclusion;                ///< This rank may never go on from here. It fails every call.
  std::vector<lane*> unfinished;  ///< Oldest first.
};

/// What the lane of a shrink holds while it is forming. The votes outlive a call that fails, and
/// the next call goes on with them, so giving up can never let a second group form.
struct shrink_state {
  shrink_state(int self, int mesh_size) : votes(self, mesh_size) {}

  consensus votes;
  lane* parent = nullptr;  ///< Null until this rank has called.
  exchange* call = nullptr;
  std::uint64_t number = 0;  ///< Of that call, or the last.
  bool is_shelved = false;   ///< It waits for the next call.
  bool keeps_number =
      false;      ///< A call has ended too late to fail the others, which may still wait.
  error failure;  ///< Ends it for good.
};

}  // namespace convene::mesh
