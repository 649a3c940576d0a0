#pragma once

#include "cpu/call.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {

/// Receives one segment from every other rank and folds them, with this rank's own, in rank order.
/// The segment that arrives last is folded straight from the link. The others wait in scratch,
/// unless they can be read in place in their senders' memory. It can be reused after `finish`.
class fold_step final : private mesh::consumer {
 public:
  /// Allocates scratch for a segment of up to `capacity` bytes from each peer.
  fold_step(call& c, std::size_t capacity);

  /// Queues a send that belongs to this step. Call it before `receive`, once for a peer at most.
  void send(int peer, std::span<const std::byte> data);

  /// Posts a receive of `own.size()` bytes from every peer, to be folded with `own` into `out`.
  /// `out` may be `own`, even while `own` is being sent.
  void receive(std::span<const std::byte> own, std::byte* out);

  /// When all these requests are done, call `finish`, which folds whatever is left.
  std::span<const mesh::request> requests() const noexcept { return requests_; }
  void finish();

 private:
  bool consume(const mesh::request& receive, std::span<const std::byte> bytes) override;

  /// Peers are kept in cyclic order, starting after this rank.
  int index_of(int peer) const noexcept {
    return peer > call_.rank ? peer - call_.rank - 1 : peer - call_.rank - 1 + call_.size;
  }
  std::byte* scratch_of(int peer) const noexcept {
    return scratch_.data() + static_cast<std::size_t>(index_of(peer)) * capacity_;
  }
  std::span<mesh::request> sends() const noexcept { return requests_.first(requests_.size() / 2); }
  std::span<mesh::request> receives() const noexcept {
    return requests_.last(requests_.size() / 2);
  }

  /// Folds the bytes from `folded_` to `end`. Those of the receive `latest` are read from `fresh`.
  void fold_to(std::size_t end, const mesh::request* latest = nullptr,
               const std::byte* fresh = nullptr);

  call& call_;
  std::size_t capacity_;
  core::pooled_array<std::byte> scratch_;
  core::pooled_array<const std::byte*> sources_;
  request_array requests_;
  std::span<const std::byte> own_;
  std::byte* out_ = nullptr;
  std::size_t folded_ = 0;  // How many bytes of `out_` have been written.
};

}  // namespace convene::cpu
