#pragma once

// The protocol under every transfer between two ranks. On the composed operation's stream, the
// sender offers a manifest; the receiver replies with the tensors that it wants; those move; and
// the receiver closes the stream. An end that declines or fails closes the stream with the error.
// Whatever these functions take by reference must last as long as the composed operation.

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

/// The sender's whole side. It returns once the receiver has closed the stream with no error.
task offer_and_send(composed_op& op, send_source src);

/// Receives the manifest. If the sender omits the entries as `known`, those of `before` are used.
task receive_offer(composed_op& op, const intake& terms, manifest& offered,
                   const manifest* before = nullptr);

/// Accepts `offered` and receives the elements. `targets` is the readiness of the targets in
/// `terms`. `result` is set only on success.
task accept_and_receive(composed_op& op, const manifest& offered, const intake& terms,
                        const readiness& targets, bundle& result);

/// As `accept_and_receive`, for a bundle that is on this rank already. The result shares its
/// tensors, unless some are strided or read-only, or `terms` have targets or a user's allocator.
task receive_local(composed_op& op, send_source src, const intake& terms, const readiness& targets,
                   int sender, bundle& result);

/// Waits for an inline message on the stream of `op`, or fails if that stream has ended.
task await_inline(composed_op& op);

// These move the body of a manifest as ordinary messages, once the receiver has its head.
task send_body(composed_op& op, const manifest& m, manifest_head head, route way);
task receive_body(composed_op& op, manifest_head head, route way, manifest& result,
                  const manifest* before = nullptr);

// These encode and decode a manifest that is short enough for an inline message.
void put_whole(core::encoder& out, const manifest& m, const manifest_head& head);
manifest get_body(core::decoder& in, const manifest_head& head, const manifest* before);

}  // namespace convene::transfer
