#pragma once

// How the two ends of a new connection prove to each other that they have the same secret, without
// sending it. A group that lets anybody in does the same with an empty one. The caller is the end
// that connects, and the listener the end that accepts. There is no I/O here.
//
//   caller    greeting:   magic, was given a secret, nonce, bootstrap id, purpose, caller's id
//   listener  challenge:  magic, was given a secret, nonce
//   caller    HMAC-SHA256(secret, "caller", audience, greeting, challenge)
//   listener  HMAC-SHA256(secret, "listener", audience, greeting, challenge), or zeros to refuse
//
// The handshake never changes, so that ranks of different versions get far enough to say so.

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
  /// Tells a caller that has reached another group's port from one that has the wrong secret.
  std::uint64_t bootstrap_id = 0;
  /// Whether rank 0 has made the secret up, for a group that was given none.
  bool is_made_up = false;

  bool was_given_secret() const noexcept { return !secret.empty() && !is_made_up; }
};

enum class purpose : std::uint8_t { messages, keepalive };

/// What a caller says about its connection. The proofs cover it.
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
    unrecognised,  ///< It does not speak this protocol, or has another bootstrap id.
    wrong_secret,
    secret_only_here,
    secret_only_there,
  };

  /// The listener's end. `fresh` must be unpredictable.
  handshake(credentials own, const nonce& fresh);

  /// The caller's end.
  handshake(credentials own, const nonce& fresh, identity self);

  status state() const noexcept { return state_; }

  /// What to send now, even if the handshake has ended.
  std::string take_output() noexcept;

  /// The size of the next message; 0 once the handshake has ended.
  std::size_t wanted() const noexcept;

  /// Takes exactly `wanted` bytes.
  void receive(std::string_view message);

  /// To be believed only once `proved`.
  const identity& caller() const noexcept { return caller_; }

  /// Once `proved`: a key that only these two ends have, for this connection alone.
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
  std::string transcript_;
  std::string output_;
};

}  // namespace convene::net
