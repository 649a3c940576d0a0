#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "link/transport.hpp"

namespace convene::link {

/// Splits one peer's byte stream into frames. Small ones arrive in batches, in a buffer; the
/// payload of a large one is read straight to where it is wanted.
class frame_reader {
 public:
  frame_reader(endpoint& owner, int peer, std::size_t max_payload) noexcept
      : owner_(&owner), peer_(peer), max_payload_(max_payload) {}

  /// Where the next bytes should go. Valid until the endpoint is next used.
  std::span<iovec> prepare();

  /// `bytes` have arrived there: delivers the frames that are now whole. Returns false if one of
  /// them is malformed.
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
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::optional<direct_frame> direct_;
  std::vector<std::byte> discard_;
  std::array<iovec, 2> targets_{};
};

}  // namespace convene::link
