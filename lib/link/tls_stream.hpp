#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "link/frame_reader.hpp"
#include "net/tls.hpp"

namespace convene::link {

/// Turns one peer's frames into TLS records and back. It makes no system call, so either socket
/// driver can move its bytes.
///
/// As without TLS, a frame is `written` only once its records are in the kernel. A record cannot be
/// taken back, so if the kernel does not take a whole batch, the batch is reported as `buffered`.
class tls_stream {
 public:
  tls_stream(endpoint& owner, int peer, std::unique_ptr<net::tls_session> session) noexcept
      : owner_(&owner), peer_(peer), session_(std::move(session)) {}

  /// Returns the records to write next; none if there are no frames. `commit_write` must follow.
  std::span<iovec> prepare_write();

  /// Called when the kernel has taken `bytes`, possibly 0, of the records from `prepare_write`.
  void commit_write(std::size_t bytes);

  /// For `write_last`: returns the record for `head`, or none if a frame or record is half written.
  std::span<iovec> prepare_last(const frame_head& head) noexcept;

  /// Returns the buffer for the next read from the socket.
  std::span<iovec> prepare_read();

  /// Called when `bytes` have been read into that buffer. Decrypts all it can into `reader`, so no
  /// frame is left here while the engine sleeps. Returns why the link must end, if it must.
  std::optional<core::disconnection> commit_read(std::size_t bytes, frame_reader& reader);

 private:
  /// The end of a record, in encrypted and in plain bytes from the start of the batch.
  struct boundary {
    std::size_t encrypted = 0;
    std::size_t plain = 0;
  };

  void encrypt_batch();
  void add(std::span<const std::byte> part);
  void add_strided(kernels::buffer_cursor payload);
  void encrypt_packed();
  void encrypt(std::span<const std::byte> text);
  std::span<iovec> unwritten() noexcept;

  endpoint* owner_;
  int peer_;
  std::unique_ptr<net::tls_session> session_;
  iovec part_{};

  std::vector<boundary> batch_;    // The records that were encrypted together; empty once written.
  boundary written_;               // How much of the batch the kernel has taken.
  bool is_buffered_ = false;       // The endpoint has been told that this batch is `buffered`.
  bool is_in_frame_ = false;       // The last batch ended in the middle of a frame.
  std::vector<std::byte> packed_;  // Short heads and payloads, collected to share one record.
  std::size_t read_size_ = 2 * net::tls_session::max_record_payload;
};

}  // namespace convene::link
