#include "net/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <new>
#include <utility>

#include "core/failure.hpp"

namespace convene::net {
namespace {

// The only suite on offer. Given others, OpenSSL may choose one whose hash is not the key's, and
// then ignore the key and look for a certificate.
constexpr const char* suite_name = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> suite_number{0x13, 0x01};
constexpr std::array<unsigned char, 7> key_identity{'c', 'o', 'n', 'v', 'e', 'n', 'e'};

/// Throws OpenSSL's error. It also clears this thread's error queue, which the program may use too.
[[noreturn]] void raise_openssl(errc code, std::string_view action) {
  const unsigned long first = ERR_get_error();  // NOLINT(google-runtime-int): OpenSSL's type
  ERR_clear_error();
  if (ERR_GET_REASON(first) == ERR_GET_REASON(ERR_R_MALLOC_FAILURE)) throw std::bad_alloc();
  const char* reason = ERR_reason_error_string(first);
  core::raise(code, "{} ({})", action, reason != nullptr ? reason : "OpenSSL gives no reason");
}

void require(bool succeeded) {
  if (!succeeded) raise_openssl(errc::backend_failure, "OpenSSL cannot run TLS 1.3");
}

}  // namespace

/// OpenSSL's callbacks: a BIO over `input_` and `output_`, and the supply of the pre-shared key.
struct tls_session::callbacks {
  static tls_session& of(BIO* bio) noexcept {
    return *static_cast<tls_session*>(BIO_get_data(bio));
  }

  static int read(BIO* bio, char* to, std::size_t most, std::size_t* size) noexcept {
    tls_session& self = of(bio);
    BIO_clear_retry_flags(bio);
    *size = asio::buffer_copy(asio::buffer(to, most), self.input_.data());
    self.input_.consume(*size);
    self.ran_dry_ = *size == 0;
    if (self.ran_dry_) BIO_set_retry_read(bio);
    return self.ran_dry_ ? 0 : 1;
  }

  static int write(BIO* bio, const char* from, std::size_t size, std::size_t* done) noexcept try {
    asio::streambuf& output = of(bio).output_;
    *done = asio::buffer_copy(output.prepare(size), asio::buffer(from, size));
    output.commit(size);
    return 1;
  } catch (const std::exception&) {
    of(bio).ran_out_of_memory_ = true;
    return 0;
  }

  // NOLINTNEXTLINE(google-runtime-int): OpenSSL's type
  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) noexcept {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  /// OpenSSL's API takes a pre-shared key in the form of a session to resume.
  static int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*size*/,
                      SSL_SESSION** found) noexcept {
    const std::string& key = of(SSL_get_rbio(ssl)).key_;
    std::unique_ptr<SSL_SESSION, void (*)(SSL_SESSION*)> session(SSL_SESSION_new(),
                                                                 SSL_SESSION_free);
    if (!session ||
        SSL_SESSION_set1_master_key(
            session.get(), reinterpret_cast<const unsigned char*>(key.data()), key.size()) != 1 ||
        SSL_SESSION_set_cipher(session.get(), SSL_CIPHER_find(ssl, suite_number.data())) != 1 ||
        SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) != 1) {
      return 0;
    }
    *found = session.release();
    return 1;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*hash*/, const unsigned char** identity,
                       std::size_t* size, SSL_SESSION** offered) noexcept {
    *identity = key_identity.data();
    *size = key_identity.size();
    return find_key(ssl, *identity, *size, offered);
  }

  // The BIO method and the context are made at first use, which takes milliseconds, and kept.

  static const BIO_METHOD* bio_method() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "convene");
      require(made != nullptr);
      BIO_meth_set_read_ex(made, read);
      BIO_meth_set_write_ex(made, write);
      BIO_meth_set_ctrl(made, control);
      return made;
    }();
    return method;
  }

  static SSL_CTX* context() {
    static SSL_CTX* const shared = [] {
      std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> made(SSL_CTX_new(TLS_method()), SSL_CTX_free);
      // One version and one suite leave no room for a downgrade. With no tickets and no session
      // cache, nothing but the pre-shared key can start a session.
      require(made && SSL_CTX_set_min_proto_version(made.get(), TLS1_3_VERSION) == 1 &&
              SSL_CTX_set_max_proto_version(made.get(), TLS1_3_VERSION) == 1 &&
              SSL_CTX_set_ciphersuites(made.get(), suite_name) == 1 &&
              SSL_CTX_set_num_tickets(made.get(), 0) == 1);
      // Require a Diffie-Hellman exchange, so a secret that leaks later opens no recorded traffic.
      SSL_CTX_clear_options(made.get(), SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
      SSL_CTX_set_session_cache_mode(made.get(), SSL_SESS_CACHE_OFF);
      SSL_CTX_set_psk_use_session_callback(made.get(), offer_key);
      SSL_CTX_set_psk_find_session_callback(made.get(), find_key);
      return made.release();
    }();
    return shared;
  }
};

tls_session::tls_session(role own, std::string key)
    : key_(std::move(key)), ssl_(SSL_new(callbacks::context()), SSL_free) {
  require(ssl_ != nullptr);
  BIO* bio = BIO_new(callbacks::bio_method());
  require(bio != nullptr);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  if (own == role::server) {
    SSL_set_accept_state(ssl_.get());
  } else {
    SSL_set_connect_state(ssl_.get());
    // No certificate is trusted, so this rejects a server that offers one instead of the key.
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
  }
}

tls_session::~tls_session() = default;

/// This avoids `SSL_get_error`, which would report an error that the program has left in this
/// thread's queue as this session's.
bool tls_session::lacks_input() {
  if (ran_out_of_memory_) throw std::bad_alloc();
  return std::exchange(ran_dry_, false);
}

bool tls_session::handshake() {
  const bool is_over = SSL_do_handshake(ssl_.get()) == 1;
  // "Reused" means that the pre-shared key was used. Without it, the other end has proved nothing.
  if (is_over ? SSL_session_reused(ssl_.get()) != 1 : !lacks_input())
    raise_openssl(errc::unauthorized, "the TLS handshake has failed");
  return is_over;
}

void tls_session::encrypt(std::span<const std::byte> text) {
  if (records_ >= records_per_key) {
    require(SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1);
    records_ = 0;
  }
  records_ += (text.size() + max_record_payload - 1) / max_record_payload;
  std::size_t size = 0;
  if (SSL_write_ex(ssl_.get(), text.data(), text.size(), &size) == 1) return;
  if (ran_out_of_memory_) throw std::bad_alloc();
  raise_openssl(errc::backend_failure, "OpenSSL cannot encrypt");
}

bool tls_session::has_input() const noexcept {
  return input_.size() > 0 || SSL_pending(ssl_.get()) > 0;
}

std::optional<std::size_t> tls_session::decrypt(std::span<std::byte> to) {
  std::size_t filled = 0;
  for (std::size_t size = 0; filled < to.size() && has_input(); filled += size) {
    if (SSL_read_ex(ssl_.get(), &to[filled], to.size() - filled, &size) == 1) continue;
    if (lacks_input()) break;
    ERR_clear_error();
    return std::nullopt;
  }
  return filled;
}

}  // namespace convene::net
