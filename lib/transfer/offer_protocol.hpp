#pragma once

// The protocol under every transfer between two ranks. On the errand's line, the giver offers a
// manifest; the taker says which tensors it wants; those move; and the taker hangs up. To decline,
// or to fail at any point, is to hang up with the cause. Every argument lasts as long as the
// errand.

#include <convene/bundle.hpp>

#include "transfer/chunks.hpp"
#include "transfer/manifest_codec.hpp"

namespace convene::transfer {

struct send_source {
  const bundle& value;
  const readiness& ready;
  bool known = false;        ///< The taker has its entries already.
  bool* accepted = nullptr;  ///< To be set when the taker has.
};

task offer_and_send(composed_op& op, send_source src);

/// Receives the manifest. `before` has the entries that the giver may say it has sent before.
task receive_offer(composed_op& op, const intake& terms, manifest& offered,
                   const manifest* before = nullptr);

/// Accepts that. `targets` is the clearance of `terms`. It sets `result` as its last act.
task accept_and_receive(composed_op& op, const manifest& offered, const intake& terms,
                        const readiness& targets, bundle& result);

/// As `take`, for a bundle of this rank's. It is shared unless `terms` say where to put it.
task receive_local(composed_op& op, send_source src, const intake& terms, const readiness& targets,
                   int sender, bundle& result);

/// Waits for a note on the errand's line, or fails with the line.
task await_inline(composed_op& op);

// The part of a manifest that follows its head, for one that is too long for a note.
task send_body(composed_op& op, const manifest& m, manifest_head head, route way);
task receive_body(composed_op& op, manifest_head head, route way, manifest& result,
                  const manifest* before = nullptr);

// A short manifest, in a note.
void put_whole(core::encoder& out, const manifest& m, const manifest_head& head);
manifest get_body(core::decoder& in, const manifest_head& head, const manifest* before);

}  // namespace convene::transfer
