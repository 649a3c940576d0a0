#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <asio/streambuf.hpp>

struct ssl_st;

namespace convene::net {

/// One end of a TLS 1.3 connection with a pre-shared key and no certificates. It does no I/O: its
/// owner fills `input` from the socket, and writes `output` to the socket.
class tls_session {
 public:
  enum class role { client, server };

  static constexpr std::size_t record_header_bytes = 5;
  static constexpr std::size_t max_record_payload = std::size_t{16} << 10;

  /// AES-GCM is safe for 2^24.5 full records under one key (RFC 8446, 5.5). A key update costs
  /// about as much as one record, so the key is updated far sooner: after at most 1 GiB.
  static constexpr std::size_t records_per_key = std::size_t{1} << 16;

  /// `key` must be unique to this connection. Throws `exception` if OpenSSL cannot run TLS 1.3.
  tls_session(role own, std::string key);
  tls_session(const tls_session&) = delete;
  tls_session& operator=(const tls_session&) = delete;
  ~tls_session();

  asio::streambuf& input() noexcept { return input_; }
  asio::streambuf& output() noexcept { return output_; }

  /// Advances the handshake as far as the input allows, and returns whether it is complete. Throws
  /// `exception` (`unauthorized`) if the other end has another key, or a message was altered.
  bool handshake();

  /// Adds whole records to the output, and keeps no reference to `text`.
  void encrypt(std::span<const std::byte> text);

  /// Whether `decrypt` has anything to work on.
  bool has_input() const noexcept;

  /// Fills `to` with authenticated plain text, as far as the input allows, and returns the number
  /// of bytes. Returns nothing if a record has been altered, which ends the session.
  std::optional<std::size_t> decrypt(std::span<std::byte> to);

 private:
  struct callbacks;

  /// Whether the OpenSSL call that has just failed only needs more input. May throw `bad_alloc`.
  bool lacks_input();

  std::string key_;
  asio::streambuf input_;
  asio::streambuf output_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::size_t records_ = 0;  // How many records the current key has encrypted.
  bool ran_dry_ = false;     // OpenSSL's last read found `input_` empty.
  bool ran_out_of_memory_ = false;
};

}  // namespace convene::net
