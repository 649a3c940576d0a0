#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "link/frame_reader.hpp"
#include "net/tls.hpp"

namespace convene::link {

/// One peer's frames as TLS records. It makes no system call, so either driver can move its bytes.
///
/// A frame counts as written only once its records are in the kernel, as it does in the clear. One
/// that has been encrypted before then is `buffered`, and is like one that is half written.
class tls_stream {
 public:
  tls_stream(endpoint& owner, int peer, std::unique_ptr<net::tls_session> session) noexcept
      : owner_(&owner), peer_(peer), session_(std::move(session)) {}

  /// The records to write next; none if the endpoint has no frames. `commit_write` must follow.
  std::span<iovec> prepare_write();

  /// The kernel has taken `bytes` of them, which may be 0.
  void commit_write(std::size_t bytes);

  /// The record for a frame with no payload; none if anything else must come first.
  std::span<iovec> prepare_last(const frame_head& head) noexcept;

  /// Where the next bytes from the socket should go.
  std::span<iovec> prepare_read();

  /// `bytes` have arrived there. It passes on all that they hold, so nothing that could be read is
  /// left here while the link sleeps. Returns why the link must end, if it must.
  std::optional<core::disconnection> commit_read(std::size_t bytes, frame_reader& reader);

 private:
  /// A place between two records, counted from the start of the batch.
  struct boundary {
    std::size_t encrypted = 0;
    std::size_t plain = 0;
  };

  void encrypt_batch();
  void add(std::span<const std::byte> part);
  void encrypt_packed();
  void encrypt(std::span<const std::byte> text);
  std::span<iovec> unwritten() noexcept;

  endpoint* owner_;
  int peer_;
  std::unique_ptr<net::tls_session> session_;
  iovec part_{};

  std::vector<boundary> batch_;  // The frames that were encrypted together; empty once written.
  boundary written_;
  bool is_buffered_ = false;
  bool is_in_frame_ = false;       // The last batch has ended within a frame.
  std::vector<std::byte> packed_;  // Short parts, which share a record.
  std::size_t read_size_ = 2 * net::tls_session::max_record_payload;
};

}  // namespace convene::link
