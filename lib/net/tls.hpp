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

/// One end of a TLS 1.3 connection whose ends share a key, and have no certificates. It does no
/// I/O: its user fills `input` from the socket, and empties `output` to it.
class tls_session {
 public:
  enum class role { client, server };

  static constexpr std::size_t record_header_bytes = 5;
  static constexpr std::size_t max_record_payload = std::size_t{16} << 10;

  /// AES-GCM allows 2^24.5 full records under one key (RFC 8446, 5.5). An update costs about as
  /// much as a record, so it comes far sooner: after at most 1 GiB.
  static constexpr std::size_t records_per_key = std::size_t{1} << 16;

  /// `key` serves this one connection. Throws `exception` if OpenSSL refuses.
  tls_session(role own, std::string key);
  tls_session(const tls_session&) = delete;
  tls_session& operator=(const tls_session&) = delete;
  ~tls_session();

  asio::streambuf& input() noexcept { return input_; }
  asio::streambuf& output() noexcept { return output_; }

  /// Goes as far as the input allows, and returns whether it is over. Throws `exception`
  /// (`unauthorized`) if the other end has another key, or a message was altered.
  bool handshake();

  /// Adds whole records to the output, and keeps no reference to `text`.
  void encrypt(std::span<const std::byte> text);

  /// Whether `decrypt` has anything to work on.
  bool has_input() const noexcept;

  /// Fills `to` as far as the input allows, with text that has been verified, and returns how far.
  /// Empty if a record has been altered, which ends the session.
  std::optional<std::size_t> decrypt(std::span<std::byte> to);

 private:
  struct callbacks;

  /// After a call has failed: whether it was only for lack of input.
  bool lacks_input();

  std::string key_;
  asio::streambuf input_;
  asio::streambuf output_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::size_t records_ = 0;  // Under the present key.
  bool ran_dry_ = false;
  bool ran_out_of_memory_ = false;
};

}  // namespace convene::net
