#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "link/transport.hpp"

namespace convene::link {

/// Splits one peer's byte stream into frames, and delivers them to the endpoint. Small frames are
/// read into a buffer, many at a time; a large payload is read straight into its `receive_buffer`.
class frame_reader {
 public:
  frame_reader(endpoint& owner, int peer, std::size_t max_payload) noexcept
      : owner_(&owner), peer_(peer), max_payload_(max_payload) {}

  /// Returns the buffers for the next read. They are valid until the endpoint is next used.
  std::span<iovec> prepare();

  /// Called when `bytes` have been read into the buffers from `prepare`. Delivers the frames that
  /// are now whole. Returns false if one of them is malformed.
  bool commit(std::size_t bytes);

 private:
  /// A frame whose head has been taken out of the buffer, and whose payload bypasses it.
  struct direct_frame {
    frame_head head;
    std::size_t received;
    std::byte* destination;
  };

  void begin_direct();
  bool deliver_buffered();
  std::optional<frame_head> buffered_head() const noexcept;

  endpoint* owner_;
  int peer_;
  std::size_t max_payload_;
  std::vector<std::byte> buffer_;
  std::size_t begin_ = 0;  // The undelivered bytes of `buffer_` are from `begin_` to `end_`.
  std::size_t end_ = 0;
  bool is_behind_ = false;
  std::optional<direct_frame> direct_;
  std::vector<std::byte> discard_;  // Takes the rest of a direct frame whose receive has ended.
  std::array<iovec, 2> targets_{};
};

}  // namespace convene::link
