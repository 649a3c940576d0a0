// The protocol of protocol.hpp, from one rank to all: the root broadcasts its manifest, a barrier
// is everybody's acceptance, and the parcels are broadcasts.

#include "comm/membership.hpp"
#include "transfer/access.hpp"
#include "transfer/collectives.hpp"
#include "transfer/landing.hpp"
#include "transfer/opening.hpp"
#include "transfer/protocol.hpp"

namespace convene::transfer {
namespace {

/// A place for every tensor: those of `l`, and new ones for those that it leaves out.
task fill_gaps(errand& e, const manifest& offered, const intake& terms, const landing& l,
               landing& all) {
  const auto cap = access::terms_of(terms).max_bytes;
  if (cap && offered.size_bytes() > *cap) {
    refuse(e, errc::limit_exceeded, "all {} bytes of a broadcast arrive, but max_bytes is {}",
           offered.size_bytes(), *cap);
  }
  auto& unwanted = e.keep<manifest>();
  for (std::size_t i = 0; i < offered.size(); ++i) {
    if (!l.wanted.has(i))
      static_cast<void>(access::append(unwanted, offered.at(i), offered.on_gpu()));
    co_await e.pace(effort_per_tensor);
  }
  auto& rest = e.keep<landing>();
  rest.ready = l.ready;  // A later event on the same stream will stand for both.
  const auto& whatever =
      e.keep<intake>(intake::allocated().max_bytes(cap.value_or(intake::default_max_bytes)));
  co_await prepare_landing(e, unwanted, whatever, rest);
  all.ready = rest.ready;
  all.tensors.reserve(offered.size());
  for (std::size_t i = 0, wanted = 0; i < offered.size(); ++i) {
    all.tensors.push_back(l.wanted.has(i) ? l.tensors[wanted++] : rest.tensors[i - wanted]);
    co_await e.pace(effort_per_tensor / 4);
  }
}

task hear_broadcast(errand& e, detail::transfer_call& call, manifest_head head, route way,
                    const clearance& targets) {
  if (const error fault = head.check()) refuse(e, fault);
  require_within_cap(e, head.body_bytes(), call.given.terms);
  auto& offered = e.keep<manifest>();
  co_await receive_body(e, head, way, offered);
  auto& l = e.keep<landing>();
  l.ready = targets;
  co_await prepare_landing(e, offered, call.given.terms, l);
  landing& all = l.wanted.has_all() ? l : e.keep<landing>();
  if (&all != &l) co_await fill_gaps(e, offered, call.given.terms, l, all);
  co_await meet(e);
  co_await move_elements(e, all.tensors, way, all.ready);
  result_of<bundle>(call) = l.result(way.peer);
}

task broadcast_script(errand& e, detail::transfer_call& call, clearance ready) {
  const bundle& value = call.given.value;
  const route way{op_kind::broadcast, call.given.peer};
  auto& own = e.keep<proposal>();
  own.refusal =
      way.peer >= 0 && way.peer < e.size ? ready.refusal : no_such_rank(way.peer, e.size, "root");
  own.set_terms(fmt::format("root {}\n", way.peer));
  own.head = manifest_head::of(value.manifest(), false);
  co_await open_collective(e, own, way.peer);
  if (e.rank != way.peer) {
    co_await hear_broadcast(e, call, own.head, way, ready);
    co_return;
  }
  co_await send_body(e, value.manifest(), own.head, way);
  co_await meet(e);
  co_await move_elements(e, value.tensors(), way, ready);
  access::set_sender(result_of<bundle>(call) = value, e.rank);
}

}  // namespace

void start_broadcast(detail::membership& group, detail::transfer_call& call,
                     const asio::cancellation_slot& slot) {
  const detail::transfer_request& given = call.given;
  const clearance ready = given.peer == group.session->ranks->rank()
                              ? clear(*group.engine, given.value.tensors(), given.opts)
                              : clear(*group.engine, given.terms, given.opts);
  group.engine->start_errand(*group.session, call, slot, [&call, ready](errand& e) {
    return broadcast_script(e, call, ready);
  });
}

}  // namespace convene::transfer
