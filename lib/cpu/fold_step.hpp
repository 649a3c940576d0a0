#pragma once

#include "cpu/call.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {

/// Receives one segment from every other rank and folds them, with this rank's own, in rank order.
/// Whichever arrives last is folded straight from the link; the others wait in scratch memory,
/// unless they can be read in place in their senders' memory.
class fold_step final : private mesh::consumer {
 public:
  /// For segments of up to `capacity` bytes.
  fold_step(call& c, std::size_t capacity);

  /// Queues a send that belongs to this step. Call it before `receive`, once for a peer at most.
  void send(int peer, std::span<const std::byte> data);

  /// Posts the receives. `out` may be `own`, even while `own` is being sent.
  void receive(std::span<const std::byte> own, std::byte* out);

  /// When these are done, call `finish`.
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

  /// Folds up to `end`, reading the part of `latest` from `fresh`.
  void fold_to(std::size_t end, const mesh::request* latest = nullptr,
               const std::byte* fresh = nullptr);

  call& call_;
  std::size_t capacity_;
  core::pooled_array<std::byte> scratch_;
  core::pooled_array<const std::byte*> sources_;
  request_array requests_;
  std::span<const std::byte> own_;
  std::byte* out_ = nullptr;
  std::size_t folded_ = 0;
};

}  // namespace convene::cpu
