#include "core/handshake.hpp"

#include <openssl/crypto.h>
#include <openssl/evp.h>

#include <utility>

#include "core/codec.hpp"
#include "core/failure.hpp"

namespace convene::core {
namespace {

constexpr std::uint64_t magic = 0x31656e65766e6f63;  // "convene1"
constexpr std::size_t challenge_bytes = sizeof magic + 1 + sizeof(nonce);
constexpr std::size_t greeting_bytes = challenge_bytes + 8 + 1 + 8;
constexpr std::size_t proof_bytes = 32;

std::string hmac(const std::string& key, const std::string& text) {
  std::string digest(proof_bytes, '\0');
  if (EVP_Q_mac(nullptr, "HMAC", nullptr, "SHA256", nullptr, key.data(), key.size(),
                reinterpret_cast<const unsigned char*>(text.data()), text.size(),
                reinterpret_cast<unsigned char*>(digest.data()), digest.size(),
                nullptr) == nullptr) {
    raise(errc::backend_failure, "OpenSSL cannot compute HMAC-SHA256; check its configuration");
  }
  return digest;
}

}  // namespace

handshake::handshake(credentials own, const nonce& fresh)
    : own_(std::move(own)), nonce_(fresh), next_(step::greeting) {}

handshake::handshake(credentials own, const nonce& fresh, introduction self)
    : own_(std::move(own)), nonce_(fresh), caller_(self), next_(step::challenge) {
  transcript_ = opening() + encoder().put(own_.meeting).put(self.use).put(self.caller).bytes();
  output_ = transcript_;
}

std::string handshake::take_output() noexcept { return std::exchange(output_, {}); }

std::size_t handshake::wanted() const noexcept {
  if (state_ != status::unfinished) return 0;
  if (next_ == step::greeting) return greeting_bytes;
  return next_ == step::challenge ? challenge_bytes : proof_bytes;
}

void handshake::receive(std::string_view message) {
  if (next_ == step::callers_proof) {
    // Only a caller who has the secret gets something against which to test guesses.
    output_ = verify("caller", message) ? proof_of("listener") : std::string(proof_bytes, '\0');
  } else if (next_ == step::listeners_proof) {
    verify("listener", message);
  } else {
    receive_opening(message);
  }
}

std::string handshake::opening() const {
  return encoder().put(magic).put(!own_.secret.empty()).bytes() +
         std::string(nonce_.data(), nonce_.size());
}

void handshake::receive_opening(std::string_view message) {
  const bool listening = next_ == step::greeting;
  decoder in(message);
  bool known = in.get<std::uint64_t>() == magic;
  const auto has_secret = in.get<std::uint8_t>();
  in.take(sizeof(nonce));
  if (listening) {
    known = in.get<std::uint64_t>() == own_.meeting && known;
    caller_ = {.use = in.get<purpose>(), .caller = in.get<std::uint64_t>()};
  }
  if (!known || !in.ok() || has_secret > 1 || caller_.use > purpose::lifeline) {
    state_ = status::stranger;
    return;
  }
  transcript_ += message;
  if (listening) transcript_ += output_ = opening();
  if ((has_secret != 0) == own_.secret.empty()) {
    state_ = has_secret != 0 ? status::secret_only_there : status::secret_only_here;
    return;
  }
  if (!listening) output_ = proof_of("caller");
  next_ = listening ? step::callers_proof : step::listeners_proof;
}

std::string handshake::proof_of(std::string_view role) const {
  return hmac(own_.secret, encoder().put(role).put(own_.audience).put(transcript_).bytes());
}

bool handshake::verify(std::string_view role, std::string_view proof) {
  const bool right = proof.size() == proof_bytes &&
                     CRYPTO_memcmp(proof.data(), proof_of(role).data(), proof_bytes) == 0;
  state_ = right ? status::proved : status::wrong_secret;
  return right;
}

}  // namespace convene::core
