// Two ends of a handshake, with the fuzzer choosing their credentials and editing what they send.
// An end must be convinced exactly when the credentials agree and nothing that it relies on
// changed.

#include "net/handshake.hpp"

#include <fuzzer/FuzzedDataProvider.h>

#include "fuzz/require.hpp"

namespace {

using convene::net::credentials;
using convene::net::handshake;
using convene::test::require;

credentials pick_credentials(FuzzedDataProvider& input) {
  return {.secret = input.PickValueInArray({"", "one", "two"}),
          .audience = input.PickValueInArray({"store", "rank 0 by TCP"}),
          .bootstrap_id = input.ConsumeIntegralInRange<std::uint64_t>(0, 1)};
}

/// Gives `to` its next message: what `from` sent, if anything, after the fuzzer's edit. Returns
/// whether that is just what was sent.
bool relay(handshake& from, handshake& to, FuzzedDataProvider& input) {
  const std::string sent = from.take_output();
  if (to.wanted() == 0) return false;
  std::string message = sent;
  message.resize(to.wanted());
  const auto at = input.ConsumeIntegralInRange<std::size_t>(0, message.size());
  const std::string edit = input.ConsumeRandomLengthString(message.size() - at);
  to.receive(message.replace(at, edit.size(), edit));
  return message == sent;
}

bool is_convinced(const handshake& end) { return end.state() == handshake::status::proved; }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using convene::net::purpose;
  FuzzedDataProvider input(data, size);
  const credentials ours = pick_credentials(input);
  const credentials theirs = input.ConsumeBool() ? pick_credentials(input) : ours;
  const convene::net::identity self{input.PickValueInArray({purpose::messages, purpose::keepalive}),
                                    input.ConsumeIntegral<std::uint8_t>()};
  handshake caller(theirs, {'c'}, self);
  handshake listener(ours, {'l'});

  bool honest = ours.secret == theirs.secret && ours.audience == theirs.audience &&
                ours.bootstrap_id == theirs.bootstrap_id;
  honest &= relay(caller, listener, input);
  honest &= relay(listener, caller, input);
  honest &= relay(caller, listener, input);
  require(is_convinced(listener) == honest);
  if (honest) require(listener.caller().use == self.use && listener.caller().caller == self.caller);
  honest &= relay(listener, caller, input);
  require(is_convinced(caller) == honest);
  require(caller.wanted() == 0 && listener.wanted() == 0);
  return 0;
}
