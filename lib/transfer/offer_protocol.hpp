#pragma once

// The protocol under every transfer between two ranks. On the composed operation's stream, the
// sender offers a manifest; the receiver replies with the tensors that it wants; those move; and
// the receiver closes the stream. To decline, or to fail at any point, is to close it with the
// cause. Every argument must last as long as the composed operation.

#include <convene/bundle.hpp>

#include "transfer/chunks.hpp"
#include "transfer/manifest_codec.hpp"

namespace convene::transfer {

struct send_source {
  const bundle& value;
  const readiness& ready;
  bool known = false;        ///< The receiver has the manifest's entries already.
  bool* accepted = nullptr;  ///< Set to true when the receiver accepts.
};

task offer_and_send(composed_op& op, send_source src);

/// Receives the manifest. `before` has the entries that the sender may say it has sent before.
task receive_offer(composed_op& op, const intake& terms, manifest& offered,
                   const manifest* before = nullptr);

/// Accepts `offered`. `targets` is the readiness of the targets in `terms`. It sets `result` last.
task accept_and_receive(composed_op& op, const manifest& offered, const intake& terms,
                        const readiness& targets, bundle& result);

/// As `accept_and_receive`, for this rank's own bundle. It is shared unless `terms` give memory.
task receive_local(composed_op& op, send_source src, const intake& terms, const readiness& targets,
                   int sender, bundle& result);

/// Waits for an inline message on the stream of `op`, or fails if that stream has ended.
task await_inline(composed_op& op);

// The part of a manifest that follows its head, for one that is too long for an inline message.
task send_body(composed_op& op, const manifest& m, manifest_head head, route way);
task receive_body(composed_op& op, manifest_head head, route way, manifest& result,
                  const manifest* before = nullptr);

// A short manifest, in an inline message.
void put_whole(core::encoder& out, const manifest& m, const manifest_head& head);
manifest get_body(core::decoder& in, const manifest_head& head, const manifest* before);

}  // namespace convene::transfer
