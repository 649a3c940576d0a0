#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include <convene/strided_view.hpp>

namespace convene {

/// One rank's sends and receives that run together, so that none has to wait for another: see
/// `send_recv`. It borrows the buffers as their views do, and can be used many times. It allocates
/// only for the results of `slice` and the like.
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
    const detail::strided_layout* layout = nullptr;  ///< If set, `data` is only the first element.

    tensor_view view() const noexcept { return {data, type, shape(count), where}; }
  };

  batch() noexcept = default;
  // Declared so that a move copies, and leaves no entry without its owner.
  batch(const batch&) noexcept = default;
  batch& operator=(const batch&) noexcept = default;
  ~batch() = default;

  /// These add a transfer, and return the batch. `peer` may be this rank. They throw `exception`
  /// (`limit_exceeded`) if the batch has `max_size` entries.
  batch& send(const const_strided_view& data, int peer) { return add(data, peer, true); }
  batch& recv(const strided_view& data, int peer) { return add(data, peer, false); }

  void clear() noexcept {
    size_ = 0;
    owners_.reset();
  }

  /// In the order in which they were added.
  std::span<const entry> entries() const noexcept { return {entries_.data(), size_}; }

 private:
  batch& add(const const_strided_view& data, int peer, bool is_send);

  std::array<entry, max_size> entries_;
  std::size_t size_ = 0;
  std::shared_ptr<const void> owners_;  // What the entries' views own, as a linked list.
};

}  // namespace convene
