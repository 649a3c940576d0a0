#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include <convene/tensor_view.hpp>

namespace convene {

/// One rank's sends and receives that run together, so that none has to wait for another: see
/// `send_recv`. It borrows the buffers as a view does, never allocates, and can be used many times.
class batch {
 public:
  static constexpr std::size_t max_size = 128;

  struct entry {
    void* data = nullptr;  ///< A send only reads it.
    std::size_t count = 0;
    int peer = 0;
    device where;
    dtype type = dtype::uint8;
    bool is_send = false;

    tensor_view view() const noexcept { return {data, type, shape(count), where}; }
  };

  batch() noexcept = default;

  /// These add a transfer, and return the batch. `peer` may be this rank. They throw `exception`
  /// (`limit_exceeded`) if the batch has `max_size` entries.
  batch& send(const_tensor_view data, int peer) { return add(data, peer, true); }
  batch& recv(tensor_view data, int peer) { return add(data, peer, false); }

  void clear() noexcept { size_ = 0; }

  /// In the order in which they were added.
  std::span<const entry> entries() const noexcept { return {entries_.data(), size_}; }

 private:
  batch& add(const_tensor_view data, int peer, bool is_send);

  std::array<entry, max_size> entries_;
  std::size_t size_ = 0;
};

// g++ 12 destroys some temporaries of a co_await expression twice, which is harmless only to these.
static_assert(std::is_trivially_copyable_v<batch>);

}  // namespace convene
