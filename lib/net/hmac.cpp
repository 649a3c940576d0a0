#include "net/hmac.hpp"

#include <openssl/crypto.h>
#include <openssl/evp.h>

#include "core/failure.hpp"

namespace convene::net {

std::string hmac(const std::string& key, std::string_view text) {
  std::string digest(hmac_bytes, '\0');
  if (EVP_Q_mac(nullptr, "HMAC", nullptr, "SHA256", nullptr, key.data(), key.size(),
                reinterpret_cast<const unsigned char*>(text.data()), text.size(),
                reinterpret_cast<unsigned char*>(digest.data()), digest.size(),
                nullptr) == nullptr) {
    core::raise(errc::backend_failure,
                "OpenSSL cannot compute HMAC-SHA256; check its configuration");
  }
  return digest;
}

bool is_hmac(std::string_view claim, const std::string& key, std::string_view text) {
  return claim.size() == hmac_bytes &&
         CRYPTO_memcmp(claim.data(), hmac(key, text).data(), hmac_bytes) == 0;
}

}  // namespace convene::net
