#pragma once

#include <convene/communicator.hpp>

#include "workload.hpp"

namespace convene::bench {

/// The call that `w` describes. They all have one type, which a coroutine can await.
inline auto initiate(const communicator& world, const workload& w, int root) {
  const options opts{.op = w.reduction};
  switch (w.op) {
    case operation::all_reduce:
      return world.all_reduce(w.in, w.out, opts);
    case operation::reduce:
      return world.reduce(w.in, w.out, root, opts);
    case operation::reduce_scatter:
      return world.reduce_scatter(w.in, w.out, opts);
    case operation::broadcast:
      return world.broadcast(w.out, root);
    case operation::all_gather:
      return world.all_gather(w.in, w.out);
    case operation::all_gather_v:
      return world.all_gather_v(w.in, w.out, w.counts);
    case operation::gather:
      return world.gather(w.in, w.out, root);
    case operation::scatter:
      return world.scatter(w.in, w.out, root);
    case operation::all_to_all:
      return world.all_to_all(w.in, w.out);
    case operation::all_to_all_v:
      return world.all_to_all_v(w.in, w.out, w.counts, w.counts);
    default:
      return world.barrier();
  }
}

}  // namespace convene::bench
