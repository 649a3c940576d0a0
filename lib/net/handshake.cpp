#include "net/handshake.hpp"

#include <utility>

#include "core/codec.hpp"
#include "net/hmac.hpp"

namespace convene::net {
namespace {

constexpr std::uint64_t magic = 0x31656e65766e6f63;  // "convene1"
constexpr std::size_t challenge_bytes = sizeof magic + 1 + sizeof(nonce);
constexpr std::size_t greeting_bytes = challenge_bytes + 8 + 1 + 8;

}  // namespace

handshake::handshake(credentials own, const nonce& fresh)
    : own_(std::move(own)), nonce_(fresh), next_(step::greeting) {}

handshake::handshake(credentials own, const nonce& fresh, identity self)
    : own_(std::move(own)), nonce_(fresh), caller_(self), next_(step::challenge) {
  transcript_ =
      opening() + core::encoder().put(own_.bootstrap_id).put(self.use).put(self.caller).bytes();
  output_ = transcript_;
}

std::string handshake::take_output() noexcept { return std::exchange(output_, {}); }

std::size_t handshake::wanted() const noexcept {
  if (state_ != status::unfinished) return 0;
  if (next_ == step::greeting) return greeting_bytes;
  return next_ == step::challenge ? challenge_bytes : hmac_bytes;
}

void handshake::receive(std::string_view message) {
  if (next_ == step::callers_proof) {
    // The listener proves itself only to a caller that has done so first. Otherwise anybody could
    // connect, collect a proof, and test guesses of the secret against it offline.
    output_ = verify("caller", message) ? proof_of("listener") : std::string(hmac_bytes, '\0');
  } else if (next_ == step::listeners_proof) {
    verify("listener", message);
  } else {
    receive_opening(message);
  }
}

/// The whole of a challenge, and the start of a greeting.
std::string handshake::opening() const {
  return core::encoder().put(magic).put(own_.was_given_secret()).bytes() +
         std::string(nonce_.data(), nonce_.size());
}

void handshake::receive_opening(std::string_view message) {
  const bool listening = next_ == step::greeting;
  core::decoder in(message);
  bool known = in.get<std::uint64_t>() == magic;
  const auto has_secret = in.get<std::uint8_t>();
  in.take(sizeof(nonce));
  if (listening) {
    known = in.get<std::uint64_t>() == own_.bootstrap_id && known;
    caller_ = {.use = in.get<purpose>(), .caller = in.get<std::uint64_t>()};
  }
  if (!known || !in.ok() || has_secret > 1 || caller_.use > purpose::keepalive) {
    state_ = status::unrecognised;
    return;
  }
  transcript_ += message;
  if (listening) transcript_ += output_ = opening();
  // `has_secret` only improves the error. Forging it admits nobody: the proofs are still checked.
  if ((has_secret != 0) != own_.was_given_secret()) {
    state_ = has_secret != 0 ? status::secret_only_there : status::secret_only_here;
    return;
  }
  if (!listening) output_ = proof_of("caller");
  next_ = listening ? step::callers_proof : step::listeners_proof;
}

/// The text that a proof signs. Each field has a length, so bytes cannot move between fields.
std::string handshake::statement_of(std::string_view role) const {
  return core::encoder().put(role).put(own_.audience).put(transcript_).bytes();
}

std::string handshake::proof_of(std::string_view role) const {
  return hmac(own_.secret, statement_of(role));
}

std::string handshake::session_key() const { return proof_of("session"); }

bool handshake::verify(std::string_view role, std::string_view proof) {
  const bool right = is_hmac(proof, own_.secret, statement_of(role));
  state_ = right ? status::proved : status::wrong_secret;
  return right;
}

}  // namespace convene::net
