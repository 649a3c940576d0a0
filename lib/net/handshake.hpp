#pragma once

// The challenge and response by which the two ends of a new connection prove that they have the
// same secret, without sending it. With `security_kind::none` the secret is empty. The caller is
// the end that connects, and the listener the end that accepts. There is no I/O here.
//
//   caller    greeting:   magic, was given a secret, nonce, bootstrap id, purpose, caller's id
//   listener  challenge:  magic, was given a secret, nonce
//   caller    HMAC-SHA256(secret, "caller", audience, greeting, challenge)
//   listener  HMAC-SHA256(secret, "listener", audience, greeting, challenge), or zeros to refuse
//
// The nonces defeat the replay of a recorded proof. The role in each proof keeps an attacker from
// reflecting it back to its sender, and the audience from relaying it to another listener. The
// format must never change, so that ranks of different versions get far enough to report that.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace convene::net {

/// What both ends must have in common.
struct credentials {
  std::string secret;
  /// Names the listener, so that a proof made for one is worth nothing at another. It is not sent.
  std::string audience;
  /// Sent in the clear, to distinguish another group's caller from one with the wrong secret.
  std::uint64_t bootstrap_id = 0;
  /// Whether rank 0 has made the secret up, for a group that was given none.
  bool is_made_up = false;

  bool was_given_secret() const noexcept { return !secret.empty() && !is_made_up; }
};

enum class purpose : std::uint8_t { messages, keepalive };

/// What a caller says about its connection. The proofs cover it, so nobody between can alter it.
struct identity {
  purpose use = purpose::messages;
  std::uint64_t caller = 0;
};

using nonce = std::array<char, 32>;

/// One end of the handshake.
class handshake {
 public:
  enum class status {
    unfinished,
    proved,
    unrecognised,  ///< The other end speaks another protocol, or has another bootstrap id.
    wrong_secret,
    secret_only_here,
    secret_only_there,
  };

  /// The listener's end. `fresh` must be unpredictable, or a recorded proof could be replayed.
  handshake(credentials own, const nonce& fresh);

  /// The caller's end, with the same demand on `fresh`.
  handshake(credentials own, const nonce& fresh, identity self);

  status state() const noexcept { return state_; }

  /// Returns the bytes to send next. There may be some even after the handshake has ended.
  std::string take_output() noexcept;

  /// The size of the next message; 0 once the handshake has ended.
  std::size_t wanted() const noexcept;

  /// `message` must have exactly `wanted()` bytes.
  void receive(std::string_view message);

  /// The caller's claim, which is unauthenticated until the state is `proved`.
  const identity& caller() const noexcept { return caller_; }

  /// Valid once `proved`. A key for this connection alone, which takes the secret to compute. It is
  /// made like a proof, but with a role of its own, so no proof on the wire reveals it.
  std::string session_key() const;

 private:
  enum class step { greeting, challenge, callers_proof, listeners_proof };

  std::string opening() const;
  void receive_opening(std::string_view message);
  std::string statement_of(std::string_view role) const;
  std::string proof_of(std::string_view role) const;
  bool verify(std::string_view role, std::string_view proof);

  credentials own_;
  nonce nonce_;
  identity caller_;
  step next_;
  status state_ = status::unfinished;
  std::string transcript_;  // The greeting and the challenge, which every proof covers.
  std::string output_;
};

}  // namespace convene::net
