#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <vector>

#include "link/ring.hpp"

namespace convene::test {

/// A rank's end of a shared-memory link, whose other end the fuzzer plays: it empties the ring when
/// it likes, and writes what it likes in the region tables.
class shared_link {
 public:
  explicit shared_link(FuzzedDataProvider& input) : input_(input) {}

  /// Frames for the protocol are handed over one by one, but for those that `put_frame` is given.
  link::ring_pair& rings() noexcept { return rings_; }

  /// Makes room for one more frame.
  void take_frame() {
    if (far_end_.has_frame()) far_end_.pop(far_end_.head().length);
  }

  /// Puts a frame where the fast path looks for one. The ring must be empty.
  void put_frame(const void* head, std::span<const std::byte> payload) {
    if (far_writer_.has_room(payload.size())) far_writer_.push(head, payload);
  }

  void expose(std::uint64_t id) {
    link::region_table::entry& entry = peer_regions_.of(id);
    entry.in_arena = input_.ConsumeBool();
    entry.id = id;
  }

  /// Cancels a region that is exposed to the rank, or releases one that the rank has exposed.
  void clear(std::uint64_t id) {
    (input_.ConsumeBool() ? own_regions_ : peer_regions_).of(id).id = 0;
  }

 private:
  class fuzzed_memory final : public link::remote_memory {
   public:
    fuzzed_memory(link::region_table& own_table, link::region_table& peer_table,
                  FuzzedDataProvider& input) noexcept
        : remote_memory(own_table, peer_table), input_(input) {}

    bool read(std::uint64_t /*address*/, std::span<std::byte> to) noexcept override {
      std::ranges::fill(to, std::byte{1});
      return !input_.ConsumeBool();
    }

   private:
    std::optional<location> locate(std::span<const std::byte> data) noexcept override {
      if (data.empty() || input_.ConsumeBool()) return std::nullopt;
      return location{0, input_.ConsumeBool()};
    }

    /// Each view is no longer than was asked for, so that reading past it is seen.
    const std::byte* view_of(std::uint64_t /*offset*/, std::size_t size) override {
      return input_.ConsumeBool() ? nullptr : views_.emplace_back(size).data();
    }

    FuzzedDataProvider& input_;
    std::vector<std::vector<std::byte>> views_;
  };

  static constexpr std::size_t capacity = 512;

  alignas(link::ring) std::array<std::byte, sizeof(link::ring) + capacity> memory_{};
  alignas(link::ring) std::array<std::byte, sizeof(link::ring) + capacity> incoming_{};
  link::region_table own_regions_{};
  link::region_table peer_regions_{};
  FuzzedDataProvider& input_;
  link::ring_reader far_end_{memory_.data(), capacity};
  link::ring_writer far_writer_{incoming_.data(), capacity};
  fuzzed_memory remote_{own_regions_, peer_regions_, input_};
  link::ring_pair rings_{{incoming_.data(), capacity}, {memory_.data(), capacity}, &remote_};
};

}  // namespace convene::test
